"""Hooks on the autograd node that accumulates a leaf's gradient, as data-parallel wrappers and
offloaders add.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

_MOST_REMEMBERED = 1 << 16
_references = Tensor._use_count  # type: ignore[attr-defined]
_ALONE = frozenset([1])

# Adding any hook takes a new handle. While nobody has, the leaves that had no hooks still have
# none.
_last_handle = -1
_without_hooks: set[int] = set()


def has_node_hooks(*leaves: Tensor) -> bool:
    global _last_handle
    if _ALONE.issuperset(map(_references, leaves)):  # a node holds its leaf, so these have no node
        return False
    if RemovableHandle.next_id != _last_handle or len(_without_hooks) > _MOST_REMEMBERED:
        _without_hooks.clear()
    elif _without_hooks.issuperset(map(id, leaves)):
        return False
    found = any(
        _references(leaf) > 1 and id(leaf) not in _without_hooks and _probe(leaf) for leaf in leaves
    )
    if not found:
        _without_hooks.update(map(id, leaves))
    _last_handle = RemovableHandle.next_id
    return found


def _probe(leaf: Tensor) -> bool:
    """A node shows its hooks only to one who adds another."""
    if not leaf.requires_grad:
        return False
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        node: Any = torch.autograd.graph.get_gradient_edge(leaf).node
    for register in (node.register_hook, node.register_prehook):
        with register(_do_nothing) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _do_nothing(*_: object) -> None:
    pass
