"""The native backend's plans, kept by what they compute and compiled in a background process.

See docs/internals/plan-cache.md.
"""
