"""Fake tensors that say what each node of a lowered graph gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from graphtap.graph.op_facts import HIDDEN_VIEWS, Op, facts_of
from graphtap.graph.trees import leaves, map_tree
from graphtap.lowering.writes import LoweringError
from graphtap.signals import reraise_interrupt

Size = int | torch.SymInt
aten = torch.ops.aten

_META = torch.device("meta")
# Given a contiguous first argument, these return its like.
_LIKE_SELF = frozenset(
    "index_put index_copy index_add index_fill scatter scatter_add "
    "scatter_reduce masked_fill masked_scatter fill zero "
    "tril triu addmm addmv baddbmm bernoulli uniform normal_functional exponential random".split()
)
_BOOLEAN = frozenset("eq ne lt le gt ge logical_and logical_or logical_xor logical_not".split())


class Layouts:
    """Asks torch's meta functions."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        self._known: dict[object, object] = {}

    def empty(
        self, shape: Sequence[Size], strides: Sequence[Size], dtype: torch.dtype | None, device: Any
    ) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return self._fake(
                torch.empty_strided(shape, strides, dtype=dtype, device=_META), device
            )

    def _fake(self, meta: Tensor, device: torch.device) -> Tensor:
        return FakeTensor(self.mode, meta, device)

    def like(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def contiguous_like(self, tensor: Tensor) -> Tensor:
        strides = [math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.dim())]
        return self.empty(tensor.shape, strides, tensor.dtype, tensor.device)

    def infer(self, op: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
        with self.mode, enable_python_dispatcher():
            return op(*args, **kwargs)

    def recall(self, op: Any, args: Any, kwargs: Any, *, is_view: bool = False) -> object:
        """`infer`, for an op that writes nothing.

        Layers repeat, and torch's own cache is slow with symbols.
        """
        key = op, _summary(args), _summary(list(kwargs.items()))
        if key not in self._known:
            result = self.infer(op, args, kwargs)
            if not is_view and _needs_trial(op, args, kwargs):
                result = self._as_the_kernel_does(result, _tried_on_zeros(op, args, kwargs))
            if leaves(result, Tensor):
                self._known[key] = map_tree(
                    lambda leaf: _Layout.of(leaf) if isinstance(leaf, Tensor) else leaf, result
                )
            return result
        return map_tree(
            lambda leaf: self._again(leaf, args[0] if is_view else None), self._known[key]
        )

    def _as_the_kernel_does(self, fakes: object, reals: list[Tensor]) -> object:
        """A meta function may lay its result out otherwise than the kernel, which has the last
        word.
        """
        remaining = iter(reals)

        def corrected(fake: Any) -> object:
            real = next(remaining, None) if isinstance(fake, Tensor) else None
            if real is None or real.shape != tuple(map(_example, fake.shape)):
                return fake
            if all(
                size < 2 or a == _example(b)
                for size, a, b in zip(real.shape, real.stride(), fake.stride())
            ):
                return fake
            if list(real.stride()) != _dense_strides(real):
                raise LoweringError(
                    "an op leaves gaps in its result, which its meta function does not tell"
                )
            strides, step = [1] * real.dim(), 1
            for dim in sorted(
                range(real.dim()), key=lambda dim: (real.stride(dim), real.shape[dim] > 1)
            ):
                strides[dim], step = step, step * fake.shape[dim]
            return self.empty(fake.shape, strides, fake.dtype, fake.device)

        return map_tree(corrected, fakes)

    def _again(self, leaf: object, viewed: Tensor | None) -> object:
        if type(leaf) is not _Layout:
            return leaf
        if viewed is None:
            return self.empty(leaf.shape, leaf.strides, leaf.dtype, leaf.device)
        with torch._C._DisableTorchDispatch():
            meta = torch.empty(0, dtype=leaf.dtype, device=_META)
            meta.set_(viewed.untyped_storage(), leaf.offset, leaf.shape, leaf.strides)
            return self._fake(meta, leaf.device)

    def view(self, op: object, args: object, kwargs: object) -> Any:
        return self.recall(op, args, kwargs, is_view=True)

    instead_of_write = infer


@dataclass
class _Layout:
    shape: Sequence[Size]
    strides: Sequence[Size]
    offset: Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> _Layout:
        return _Layout(
            tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
        )


def _example(size: object) -> Any:
    return (
        size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size
    )


def _needs_trial(op: Op, args: object, kwargs: object) -> bool:
    """On contiguous tensors, meta functions are right.

    A product is laid out alike whatever it is given.
    """
    if facts_of(op).may_draw or op.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm"):
        return False
    tensors = leaves((args, kwargs), Tensor)
    return all(tensor.device != _META for tensor in tensors) and not all(
        map(_is_contiguous_now, tensors)
    )


def _is_contiguous_now(tensor: Tensor) -> bool:
    """At the example's sizes. Asking the tensor would add conditions on the symbols."""
    shape = list(map(_example, tensor.shape))
    return all(
        _example(stride) == math.prod(shape[dim + 1 :])
        for dim, stride in enumerate(tensor.stride())
    )


def _tried_on_zeros(op: Op, args: Sequence[object], kwargs: dict[str, object]) -> list[Tensor]:
    """What the kernel gives at the example's sizes; nothing if zeros are not to its taste."""

    def real(leaf: object) -> Any:
        if not isinstance(leaf, Tensor):
            return _example(leaf)
        shape, strides = list(map(_example, leaf.shape)), list(map(_example, leaf.stride()))
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
        return torch.zeros(span, dtype=leaf.dtype, device=leaf.device).as_strided(shape, strides)

    with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast(), torch.no_grad():
        try:
            return leaves(op(*map_tree(real, args), **map_tree(real, kwargs)), Tensor)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            reraise_interrupt(error)
            return []


def _summary(tree: object) -> object:
    if isinstance(tree, Tensor):
        # It may have a bit that a layout does not tell.
        is_lazy = tree.is_complex() or tree.is_neg()
        return object() if is_lazy else _summary(list(vars(_Layout.of(tree)).values()))
    if isinstance(tree, (tuple, list)):
        return tuple(map(_summary, tree))
    return type(tree), tree.node.expr if isinstance(
        tree, torch.SymInt | torch.SymFloat | torch.SymBool
    ) else tree


class StaticLayouts(Layouts):
    """Where sizes are fixed, nearly every answer is known without them.

    They are slow, and import Dynamo.
    """

    def __init__(self) -> None:
        super().__init__(_DormantMode())
        self._metas: dict[int, tuple[Tensor, torch.device, Tensor]] = {}

    def _fake(self, meta: Tensor, device: torch.device) -> Tensor:
        fake = FakeTensor(self.mode, meta, device)
        self._metas[id(fake)] = meta, device, fake
        return fake

    def view(self, op: Any, args: Any, kwargs: Any) -> Any:
        if id(args[0]) not in self._metas:
            return self.infer(op, args, kwargs)
        meta, device, _ = self._metas[id(args[0])]
        return map_tree(
            lambda part: self._fake(part, device),
            HIDDEN_VIEWS.get(op, op)(meta, *args[1:], **kwargs),
        )

    def instead_of_write(self, op: Op, args: Any, kwargs: dict[str, object]) -> object:
        name = op.overloadpacket.__name__
        if isinstance(args[0], Tensor):
            return (
                self._predict(name, args[0])
                if self._is_plain(op, name, args)
                else self.infer(op, args, kwargs)
            )
        rows = [
            [a[i] if isinstance(a, (list, tuple)) else a for a in args] for i in range(len(args[0]))
        ]
        if all(self._is_plain(op, name, row) for row in rows):
            return [self._predict(name, row[0]) for row in rows]
        return self.infer(op, args, kwargs)

    @staticmethod
    def _is_plain(op: object, name: str, args: Sequence[Any]) -> bool:
        first = args[0]
        if name in ("copy", "fill", "zero") or (name in _LIKE_SELF and first.is_contiguous()):
            return True
        if name in _LIKE_SELF or not facts_of(op).is_pointwise:
            return False
        others = [other for other in args[1:] if isinstance(other, Tensor)]
        return (name not in _BOOLEAN or first.dtype is torch.bool) and all(
            _yields_to(o, first) for o in others
        )

    def _predict(self, name: str, first: Tensor) -> Tensor:
        strides = first.stride() if name == "copy" else _dense_strides(first)
        return self.empty(first.shape, strides, first.dtype, first.device)


class _DormantMode(FakeTensorMode):
    """A fake mode that sets itself up, and so imports Dynamo, only if something is run under it."""

    allow_meta = _allow_unsafe_data_ptr_access = static_shapes = True
    in_kernel_invocation = propagate_real_tensors = False
    shape_env = None

    def __init__(self) -> None:
        self._is_awake = False

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or self.__dict__.get("_is_awake", True):
            raise AttributeError(name)
        self._is_awake = True
        super().__init__()
        return getattr(self, name)


def _yields_to(other: Tensor, first: Tensor) -> bool:
    """Whether type promotion gives the dtype of `first`."""
    if other.dtype is first.dtype:
        return True
    is_weaker = not other.is_floating_point() or (other.dim() == 0 and first.dim() > 0)
    return first.is_floating_point() and not other.is_complex() and is_weaker


def _dense_strides(tensor: Tensor) -> list[int]:
    """Strides with no gaps, in the order of the tensor's own."""
    strides, step = list(tensor.stride()), 1
    for dim in sorted(range(tensor.dim()), key=tensor.stride):
        if tensor.shape[dim] > 1:
            strides[dim], step = step, step * tensor.shape[dim]
    return strides


def follows_strides(op: Op) -> bool:
    """Of the pure form of an op that writes.

    For the others, meta functions and kernels can disagree on strides.
    """
    name = op.overloadpacket.__name__
    return name in ("copy", "fill", "zero") or (
        torch.Tag.pointwise in op.tags and name not in _LIKE_SELF
    )


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Of two tensors of one shape. The stride of a dimension of size 1 means nothing."""
    return a.dtype is b.dtype and all(
        x == y or size == 1 for size, x, y in zip(a.shape, a.stride(), b.stride())
    )


def repeats_elements(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))


def may_clash(a: Tensor, b: Tensor) -> bool:
    """Whether two views of one memory share elements other than place for place."""
    first, second = ((*t.shape, *t.stride(), t.storage_offset()) for t in (a, b))
    if a.dtype is not b.dtype:
        return True
    if first == second:
        return False
    if not all(type(number) is int for number in first + second):
        return not _are_apart(a, b)
    marks = torch.zeros(max(_end(a), _end(b)), dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def _are_apart(a: Tensor, b: Tensor) -> bool:
    return bool(_end(a) <= b.storage_offset() or _end(b) <= a.storage_offset())


def _end(tensor: Tensor) -> Size:
    return (
        tensor.storage_offset()
        + 1
        + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    )
