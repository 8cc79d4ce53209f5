"""Reads and changes a running program's values by name, for `extract` and `patch`.

The program runs under a recorder of its own, so the names are those of `capture`. That recorder
sits on top of any other: under `compile`, the monitor sees the program, the patches' functions and
the early exit as one ordinary program.
"""
