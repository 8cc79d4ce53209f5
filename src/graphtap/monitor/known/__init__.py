"""The table of known builtins: for each callable whose inside we cannot watch, what it reads and
writes.

A row is a function of the monitor and the call. A callable with no row is not replayed, unless it
is torch's and the recorder hears of it. Importing a module of this package enters its rows.
"""

from graphtap.monitor.known import (
    arrays,
    checkpoints,
    clocks,
    containers,
    data_parallel,
    devices,
    files,
    heaps,
    hooks,
    libraries,
    objects,
    output,
    state,
    subclasses,
    torch_calls,
    transforms,
    values,
)

__all__ = [
    "arrays",
    "checkpoints",
    "clocks",
    "containers",
    "data_parallel",
    "devices",
    "files",
    "heaps",
    "hooks",
    "libraries",
    "objects",
    "output",
    "state",
    "subclasses",
    "torch_calls",
    "transforms",
    "values",
]
