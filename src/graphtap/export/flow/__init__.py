"""Finds the paths that the example did not take, and joins them all in one graph with regions."""
