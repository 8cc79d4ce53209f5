"""Turns calls into pure ATen graphs."""
