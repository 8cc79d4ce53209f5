"""What the program does to tensors, as far as guards and undoing go.

The recorder tells `observer.py` of it.
"""
