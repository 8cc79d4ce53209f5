"""What the program reads and writes of Python's objects and of global settings, as guards and
effects.
"""
