"""What we know about torch's callables and ATen's ops."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
_Key = torch._C.DispatchKey


def _members(names: str) -> set[Any]:
    """Tensor's methods and properties, as a function mode is handed them. Older versions lack some."""
    found = [getattr(Tensor, name) for name in names.split() if hasattr(Tensor, name)]
    return {member if callable(member) else member.__get__ for member in found}


SIZE_QUERIES = _members("shape size __len__")
# These answers change with sizes; those to TYPE_QUERIES do not.
LAYOUT_QUERIES = SIZE_QUERIES | _members("numel nelement stride is_contiguous nbytes is_same_size") | {torch.numel}
TYPE_QUERIES = _members(
    "dim ndim ndimension dtype device layout requires_grad is_floating_point is_complex is_signed element_size "
    "itemsize is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia is_sparse is_sparse_csr is_mkldnn is_nested "
    "is_quantized is_conj is_neg is_inference get_device"
) | {torch.is_floating_point, torch.is_complex, torch.result_type}
QUERIES = LAYOUT_QUERIES | TYPE_QUERIES
# The gradient slot and a tensor's identity are Python state, which the monitor looks after.
UNRECORDED = _members("grad _grad __hash__") | {Tensor.grad.__set__, Tensor._grad.__set__}  # type: ignore[union-attr]
ESCAPES = _members("numpy __array__ __dlpack__ data_ptr const_data_ptr untyped_storage storage _typed_storage")
ESCAPES.add(torch.utils.dlpack.to_dlpack)  # type: ignore[attr-defined]
TEXTS = _members("__repr__ __format__")
CONVERSIONS = _members("__int__ __float__ __index__ __len__")  # CPython makes a new number of what these return
SETS_REQUIRES_GRAD = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# Whatever the sizes, each of these hands back its input, or never does.
ALWAYS_SAME = frozenset(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout to type type_as float double half "
    "bfloat16 int long bool cpu cuda as_tensor flatten requires_grad_".split()
)
# Only the type or shape of some arguments matters to these, so the ops inside need not touch them all.
_READS_METADATA = frozenset("to new_zeros new_ones new_empty new_full multi_head_attention_forward".split())

_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
_STATISTICS = ("running_mean", "running_var")
# These update their running statistics, though their schemas do not say so.
_STATISTICS_UPDATES = ("batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
_SCRIPT_EFFECTS = (
    "prim::Print prim::SetAttr prim::CallMethod aten::warn aten::manual_seed aten::backward aten::save "
    "aten::batch_norm aten::instance_norm"
).split()
SIZED_BY_FLOATS = ("range", "interpolate", "upsample", "fractional")  # in the names of calls
_DATA_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_SIZED_BY_DATA = ("_pack_padded_sequence", "_padded_dense_to_jagged_forward")  # though torch has not tagged them
_DROPOUT_ARGUMENT = "dropout_p"


class Op(NamedTuple):
    name: str
    written: tuple[tuple[int, str], ...] = ()  # position and name of each argument that the schema says is written
    is_foreign: bool = False  # not ATen's: its schema may not tell all
    is_composite: bool = False
    is_random: bool = False
    is_pointwise: bool = False
    reads_data: bool = False  # what it returns, or how large, depends on the contents of its inputs
    is_silent: bool = False  # does nothing to tensors
    is_simple: bool = False  # none of the above but pointwise


_described: dict[int, tuple[Op, Any]] = {}  # by id, since hashing an op runs Python


def describe(op: Any) -> Op:
    if id(op) not in _described:
        found = _describe(op)
        is_special = found.name.startswith(("lift_fresh", "as_strided")) or "batch_norm" in found.name
        is_simple = not is_special and found == Op(found.name, is_pointwise=found.is_pointwise)
        _described[id(op)] = found._replace(is_simple=is_simple), op
    return _described[id(op)][0]


def _describe(op: Any) -> Op:
    if not isinstance(op, torch._ops.OpOverload):
        return Op(op.__name__, is_foreign=True)
    arguments, name = op._schema.arguments, op.overloadpacket.__name__
    has_kernel = torch._C._dispatch_has_kernel(op.name())
    kernels = (_Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd)
    return Op(
        name.strip("_") if name.startswith("__") else name,
        written=tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write),
        is_foreign=op.namespace not in ("aten", "prims", "prim"),
        is_composite=has_kernel
        and op.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd)
        and not any(map(op.has_kernel_for_dispatch_key, kernels)),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_pointwise=torch.Tag.pointwise in op.tags or name.startswith("_foreach_"),
        reads_data=not _DATA_TAGS.isdisjoint(op.tags) or name in _SIZED_BY_DATA,
        is_silent=op.namespace in ("profiler", "prim"),
    )


def written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call of an op writes."""
    if getattr(op, "overloadpacket", None) in _BATCH_NORMS:  # their schemas hide the running statistics
        return list(args[3:5]) if args[5] else []
    if describe(op).name in _STATISTICS_UPDATES:
        return [given for given, argument in zip(args, op._schema.arguments) if argument.name in _STATISTICS]
    if op.namespace == "c10d":  # so do these, their buffers
        return list(args[:1])
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in describe(op).written]


def draws(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an op that may be random is so in this call. Attention without dropout is not."""
    names = [argument.name for argument in op._schema.arguments]
    return _DROPOUT_ARGUMENT not in names or bool((dict(zip(names, args)) | kwargs).get(_DROPOUT_ARGUMENT))


def reads_data(op: Any, args: tuple[Any, ...]) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return describe(op).reads_data


def reads_metadata_only(name: str) -> bool:
    return name in _READS_METADATA or name.endswith(("_as", "_like"))


def is_extension(op: Any) -> bool:
    """Whether a `torch.ops` callable was registered by someone other than torch."""
    return str(op).partition(".")[0] not in ("aten", "prims", "prim", "c10d", "_c10d_functional", "profiler")


def is_silent(op: Any) -> bool:
    return str(op).startswith("profiler.")


def is_pure_script(function: Any) -> bool:
    """Whether it is a TorchScript function or method in which no branch writes, prints or leaves ATen."""
    if not isinstance(function, torch._C.ScriptFunction | torch._C.ScriptMethod):
        return False
    with torch._C._DisableTorchDispatch():  # printing a constant runs ops
        text = str(function.inlined_graph)  # type: ignore[union-attr]
    kinds = set(re.findall(r"\b(\w+::\w+)[(\[]", text))
    is_effect = ((kind.endswith("_") and not kind.endswith("__")) or kind in _SCRIPT_EFFECTS for kind in kinds)
    if re.search(r" = \^|(\[\]|Dict\().* = prim::GetAttr", text):  # Python, or a module's list, which it may edit
        return False
    return not any(is_effect) and not any(is_extension(kind.replace("::", ".")) for kind in kinds)
