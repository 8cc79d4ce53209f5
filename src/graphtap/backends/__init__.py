"""Backends turn a graph of ATen ops into a callable."""
