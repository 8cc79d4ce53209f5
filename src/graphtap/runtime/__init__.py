"""What capturing and compiling need of the process: holding interrupts, locks, torch's mode stacks
and warnings.
"""
