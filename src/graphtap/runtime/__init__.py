"""What capturing and compiling need of the process: holding interrupts, locks, memory, random
numbers, torch's mode stacks and warnings.
"""
