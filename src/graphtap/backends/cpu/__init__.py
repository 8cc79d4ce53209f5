"""The CPU target: C++ kernels, and the compiler and cache that load them.

See docs/internals/kernels.md.
"""
