"""Whether a DistributedDataParallel has hooked into a leaf's autograd node.

Those hooks are C++, and nothing on the leaf or its node shows them. So the wrappers are found by a
search of the heap, which is repeated only when a reducer has been made or freed.
"""

from __future__ import annotations

import gc
import sys
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


@dataclass
class _Found:
    references: int = 0  # to the reducers' class, of which each instance has one
    reducers: list[weakref.ref[object]] = field(default_factory=list)
    leaves: frozenset[int] = frozenset()  # by id. A reducer keeps its own alive


_found = _Found()


def has_reducer(*leaves: Tensor) -> bool:
    global _found
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return False
    references = sys.getrefcount(torch._C._distributed_c10d.Reducer)
    if references != _found.references or not all(each() for each in _found.reducers):
        wrappers = [each for each in _wrappers() if "reducer" in vars(each)]
        _found = _Found(
            references,
            [weakref.ref(each.reducer) for each in wrappers],
            frozenset(id(leaf) for each in wrappers for leaf in each._module_parameters),
        )
    return not _found.leaves.isdisjoint(map(id, leaves))


def _wrappers() -> list[DistributedDataParallel]:
    return [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
