"""A bundle: a C library with a model's kernels, which needs neither torch nor Python.

See docs/internals/bundles.md.
"""
