"""Translates a graph of ATen ops to the IR. `translate.py` is the way in."""
