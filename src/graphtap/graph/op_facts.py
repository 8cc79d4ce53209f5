"""What is true of ATen's ops, where their schemas and tags do not say it or say it wrongly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload

T = TypeVar("T")
Op: TypeAlias = "OpOverload[..., object]"
aten = torch.ops.aten

# Views whose schemas do not say so, each with the ordinary view that is laid out alike.
HIDDEN_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
# These write their running statistics, though their schemas do not say so. Those with a `training`
# argument do so only in training.
_HIDDEN_WRITERS = frozenset(
    """
    native_batch_norm cudnn_batch_norm miopen_batch_norm
    batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts
    """.split()
)
_STATISTICS = ("running_mean", "running_var")
# Their results' sizes depend on data, though torch has not tagged them so.
_SIZED_BY_DATA = ("_pack_padded_sequence", "_padded_dense_to_jagged_forward")
_DATA_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class OpFacts(NamedTuple):
    is_view: bool = False  # its results share memory with its first argument
    is_pointwise: bool = False
    may_draw: bool = False  # `draws` says whether one call does
    reads_data: bool = False  # what it returns, or how large, depends on the contents of its inputs
    updates_statistics: bool = False  # batch norm's, which autograd does not record as a write
    hides_writes: bool = False  # `written` knows more than its schema


def facts_of(target: object) -> OpFacts:
    """Of anything but an op, nothing is known."""
    return _facts_of(target) if isinstance(target, OpOverload) else _NOTHING


_NOTHING = OpFacts()


@cache
def _facts_of(op: Op) -> OpFacts:
    name = op.overloadpacket.__name__
    aliases = [result.alias_info for result in op._schema.returns if result.alias_info]
    hides_statistics = name in _HIDDEN_WRITERS
    return OpFacts(
        is_view=op in HIDDEN_VIEWS or any(not alias.is_write for alias in aliases),
        is_pointwise=torch.Tag.pointwise in op.tags or name.startswith("_foreach_"),
        may_draw=torch.Tag.nondeterministic_seeded in op.tags,
        reads_data=not _DATA_TAGS.isdisjoint(op.tags) or name in _SIZED_BY_DATA,
        updates_statistics=hides_statistics
        or any(name in _STATISTICS for name in _declared_writes(op)),
        hides_writes=hides_statistics or op.namespace == "c10d",
    )


def written(op: Op, args: Sequence[T], kwargs: Mapping[str, T]) -> list[T]:
    """The arguments that this call writes."""
    if op.namespace == "c10d":  # a collective fills its buffers
        return list(args[:1])
    given = _by_name(op, args, kwargs)
    names = _declared_writes(op)
    if facts_of(op).hides_writes:
        names = _STATISTICS if given.get("training", True) else ()
    return [given[name] for name in names if given.get(name) is not None]


def draws(op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether this call takes random numbers. Attention without dropout does not."""
    if not isinstance(op, OpOverload) or not facts_of(op).may_draw:
        return False
    has_dropout = any(argument.name == "dropout_p" for argument in op._schema.arguments)
    return not has_dropout or bool(_by_name(op, args, kwargs).get("dropout_p"))


@cache
def _declared_writes(op: Op) -> tuple[str, ...]:
    arguments = op._schema.arguments
    return tuple(
        argument.name
        for argument in arguments
        if argument.alias_info and argument.alias_info.is_write
    )


def _by_name(op: Op, args: Sequence[T], kwargs: Mapping[str, T]) -> dict[str, T]:
    return dict(zip(_argument_names(op), args)) | dict(kwargs)


@cache
def _argument_names(op: Op) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)
