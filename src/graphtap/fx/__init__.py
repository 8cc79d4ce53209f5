"""A graph as an fx module."""
