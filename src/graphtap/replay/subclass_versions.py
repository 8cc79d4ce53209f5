"""Lets frozen plans notice an in-place op on a tensor subclass.

Such an op increments the subclass's version. Its `__torch_dispatch__` then writes the inner
tensors, which are what a plan has frozen, where torch increments none.
"""

from __future__ import annotations

from operator import attrgetter
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from graphtap.graph.subclasses import inner_tensors, is_subclass

_version_of = attrgetter("_version")
# For the memory of an inner tensor, the latest version of its subclass that it has heard of.
_passed_on: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()


class SubclassVersions:
    def __init__(self) -> None:
        self._latest: list[int] = []

    def pass_on(self, *subclasses: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            versions = list(map(_version_of, subclasses))
            if versions != self._latest:
                for subclass, version in zip(subclasses, versions):
                    _pass_on(subclass, version)
                self._latest = versions


def _pass_on(subclass: Tensor, version: int) -> None:
    inner = [tensor for _, tensor in inner_tensors(subclass) if _may_be_frozen(tensor)]
    stale = [tensor for tensor in inner if _passed_on.get(tensor.untyped_storage(), 0) != version]
    torch.autograd.graph.increment_version(stale)
    _passed_on.update((tensor.untyped_storage(), version) for tensor in stale)


def _may_be_frozen(tensor: Tensor) -> bool:
    return not is_subclass(tensor) and tensor.layout is torch.strided and not tensor.is_inference()
