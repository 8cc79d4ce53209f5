"""ATen ops that the ONNX and Core ML converters refuse or get wrong, in terms of ops that they get right."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table, get_decompositions
from torch.export import ExportedProgram

from graphtap.errors import ExportError
from graphtap.formats.export import naming
from graphtap.formats.export.report import first_line

aten = torch.ops.aten
T = TypeVar("T")


def _view(x: Tensor, shape: list[int]) -> Any:
    """Taking writes out of a graph can change strides, which these formats do not have anyway."""
    return NotImplemented if x.is_contiguous() else x.clone(memory_format=torch.contiguous_format).view(shape)


def _fill(x: Tensor, value: Any) -> Tensor:
    return torch.full_like(x, float(value) if x.is_floating_point() and type(value) in (int, bool) else value)


def _diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    moved = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = (torch.arange(size, device=x.device) for size in moved.shape[-2:])
    along = (columns - max(offset, 0)).clamp(0, source.shape[-1] - 1)
    result = torch.where(columns - rows[:, None] == offset, source.index_select(-1, along).unsqueeze(-2), moved)
    return result.movedim((-2, -1), (dim1, dim2))


def _bernoulli(x: Tensor, p: Any, **_: Any) -> Any:
    return (torch.rand_like(x, dtype=torch.float32) < p).to(x.dtype)


TABLE: dict[Any, Callable[..., Any]] = {
    aten.view.default: _view,
    aten.fill.Scalar: _fill,
    aten.zero.default: lambda x: _fill(x, 0),
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.amin.default: lambda x, dim=(), keepdim=False: NotImplemented if dim else x.amin([*range(x.dim())], keepdim),
    aten.amax.default: lambda x, dim=(), keepdim=False: NotImplemented if dim else x.amax([*range(x.dim())], keepdim),
    aten.cdist.default: lambda a, b, p=2, mode=None: (a[..., None, :] - b[..., None, :, :]).norm(p, -1),
    aten.uniform.default: lambda x, low=0, high=1, **_: torch.rand_like(x) * (high - low) + low,
    aten.normal_functional.default: lambda x, mean=0, std=1, **_: torch.randn_like(x) * std + mean,
    aten.exponential.default: lambda x, rate=1, **_: torch.log(1 - torch.rand_like(x)) / -rate,
    aten.bernoulli.default: lambda x, **_: _bernoulli(x, x),
    aten.bernoulli.p: _bernoulli,
    aten.bernoulli.Tensor: _bernoulli,
    # In training mode, both converters would use the running statistics.
    **get_decompositions([aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit.no_stats]),
}


@cache
def standard() -> dict[Any, Callable[..., Any]]:
    """torch's way from any op to its core set."""
    return torch.export.default_decompositions().materialize()


def converted(
    exported: ExportedProgram,
    table: dict[Any, Callable[..., Any]],
    convert: Callable[[ExportedProgram], T],
    culprit: Callable[[ExportedProgram, Exception], torch.fx.Node | None],
    converter: str,
) -> T:
    """Convert. Each op that the converter fails on is taken apart, if torch knows how, for another try."""
    table, failures = table | TABLE, []
    while True:
        decomposed = exported.run_decompositions(table)
        try:
            return convert(decomposed)
        except Exception as error:
            failures.append((op := culprit(decomposed, error), error))
        # Without a culprit, it may be a part of an op that the converter took apart itself.
        target: Any = op and op.target
        more: dict[Any, Any] = {target: standard().get(target) or decomposition_table.get(target)} if op else standard()
        if not (more := {key: parts for key, parts in more.items() if parts and key not in table}):
            break
        table |= more
    # The user knows nothing of primitives, so the last op of theirs gets the blame.
    op, reason = next((f for f in reversed(failures) if f[0] and "prims." not in str(f[0].target)), failures[0])
    cause = f"{converter} cannot convert {op.target if op else 'the graph'}: {first_line(reason)}"
    remedy = "Write that with other ops, or put it in an autograd.Function and use graphtap.register_export."
    raise ExportError(cause, place=op and naming.about(op).get("source"), remedy=remedy) from reason
