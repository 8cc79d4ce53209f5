"""Capture the graph of any PyTorch program by running it."""
