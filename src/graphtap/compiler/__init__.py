"""Compiles a graph of ATen ops to a plan, for any `Target`. `pipeline.py` lists the passes."""
