"""What we know about torch's callables and ATen's ops."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphtap.graph import op_facts
from graphtap.graph.op_facts import facts_of

aten = torch.ops.aten
_Key = torch._C.DispatchKey


def _members(names: str) -> set[object]:
    """Tensor's methods and properties, as a function mode is handed them.

    Older versions lack some.
    """
    found = [getattr(Tensor, name) for name in names.split() if hasattr(Tensor, name)]
    return {member if callable(member) else member.__get__ for member in found}


SIZE_QUERIES = _members("shape size __len__")
# These answers change with sizes; those to TYPE_QUERIES do not.
LAYOUT_QUERIES = (
    SIZE_QUERIES
    | _members("numel nelement stride is_contiguous nbytes is_same_size")
    | {torch.numel}
)
TYPE_QUERIES = _members(
    "dim ndim ndimension dtype device layout requires_grad "
    "is_floating_point is_complex is_signed element_size "
    "itemsize is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia "
    "is_sparse is_sparse_csr is_mkldnn is_nested "
    "is_quantized is_conj is_neg is_inference get_device"
) | {torch.is_floating_point, torch.is_complex, torch.result_type}
QUERIES = LAYOUT_QUERIES | TYPE_QUERIES
# The gradient slot and a tensor's identity are Python state, which the monitor looks after.
UNRECORDED = _members("grad _grad __hash__") | {Tensor.grad.__set__, Tensor._grad.__set__}  # type: ignore[union-attr]
ESCAPES = _members(
    "numpy __array__ __dlpack__ data_ptr const_data_ptr untyped_storage storage _typed_storage"
)
ESCAPES.add(torch.utils.dlpack.to_dlpack)  # type: ignore[attr-defined]
TEXTS = _members("__repr__ __format__")
# CPython makes a new number of what these return.
CONVERSIONS = _members("__int__ __float__ __index__ __len__")
SETS_REQUIRES_GRAD = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
# Autocast reaches the products inside their kernels, but not beneath a dispatch mode or in a plan.
AUTOCAST_INSIDE = {torch.linalg.pinv, torch.bilinear}
BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# Whatever the sizes, each of these hands back its input, or never does.
ALWAYS_SAME = frozenset(
    "dropout dropout1d dropout2d dropout3d alpha_dropout "
    "feature_alpha_dropout to type type_as float double half "
    "bfloat16 int long bool cpu cuda as_tensor flatten requires_grad_".split()
)
# Only the type or shape of some arguments matters to these, so the ops inside need not touch them
# all.
_READS_METADATA = frozenset(
    "to new_zeros new_ones new_empty new_full multi_head_attention_forward _make_dual".split()
)

_SCRIPT_EFFECTS = (
    "prim::Print prim::SetAttr prim::CallMethod aten::warn "
    "aten::manual_seed aten::backward aten::save "
    "aten::batch_norm aten::instance_norm"
).split()
# Forward-mode differentiation asks these of each tangent.
_LAYOUT_QUESTIONS = ("is_same_size", "_has_same_storage_numel")
# These hand a tensor that is known to be zero, and has no memory, on to another op.
_PASS_ON_ZEROS = (aten.mul.Scalar, aten.add.Scalar)
_NAMESPACES = ("aten", "prims", "prim", "c10d", "_c10d_functional", "profiler")
_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "")  # as torch.library names them
SIZED_BY_FLOATS = ("range", "interpolate", "upsample", "fractional")  # in the names of calls


class Op(NamedTuple):
    """How the dispatch mode treats an op."""

    name: str
    may_write: bool = False
    is_foreign: bool = False  # not ATen's: its schema may not tell all
    is_composite: bool = False
    is_random: bool = False
    reads_data: bool = False  # what it returns, or how large, depends on the contents of its inputs
    is_silent: bool = False  # does nothing to tensors
    passes_on_zeros: bool = False
    takes_packed_weights: bool = False
    is_simple: bool = False  # none of the above


_described: dict[int, tuple[Op, object]] = {}  # by id, since hashing an op runs Python


def describe(op: object) -> Op:
    if id(op) not in _described:
        found = _describe(op)
        is_special = found.name.startswith(("lift_fresh", "as_strided"))
        is_simple = not is_special and found == Op(found.name)
        _described[id(op)] = found._replace(is_simple=is_simple), op
    return _described[id(op)][0]


def _describe(op: Any) -> Op:
    if not isinstance(op, torch._ops.OpOverload):
        return Op(op.__name__, is_foreign=True)
    facts, name = facts_of(op), op.overloadpacket.__name__
    has_kernel = torch._C._dispatch_has_kernel(op.name())
    kernels = (_Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd)
    return Op(
        name.strip("_") if name.startswith("__") else name,
        may_write=op._schema.is_mutable or facts.hides_writes,
        is_foreign=op.namespace not in ("aten", "prims", "prim") and not _takes_packed_weights(op),
        is_composite=has_kernel
        and op.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd)
        and not any(map(op.has_kernel_for_dispatch_key, kernels)),
        is_random=facts.may_draw,
        reads_data=facts.reads_data,
        is_silent=op.namespace in ("profiler", "prim") or name in _LAYOUT_QUESTIONS,
        passes_on_zeros=op in _PASS_ON_ZEROS,
        takes_packed_weights=_takes_packed_weights(op),
    )


def _takes_packed_weights(op: Any) -> bool:
    """Whether it is one of torch's quantised layers, whose weights are in an object of torch's own
    that never changes.
    """
    if not str(op).startswith(("quantized.", "aten.quantized_")):
        return False
    if isinstance(op, torch._ops.OpOverloadPacket):
        return any(_takes_packed_weights(getattr(op, name)) for name in op.overloads())
    return any("torch.classes." in str(argument.type) for argument in op._schema.arguments)


def reads_data(op: object, args: tuple[Any, ...]) -> bool:
    if op is aten.index.Tensor:
        return any(
            index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
        )
    return describe(op).reads_data


def reads_metadata_only(name: str) -> bool:
    return name in _READS_METADATA or name.endswith(("_as", "_like"))


def is_extension(op: object) -> bool:
    """Whether a `torch.ops` callable was registered by someone other than torch."""
    is_torchs = str(op).partition(".")[0] in _NAMESPACES
    return not is_torchs and not (isinstance(op, OPERATORS) and _takes_packed_weights(op))


def python_composite(func: Any) -> op_facts.Op | None:
    """The op that a `torch.ops` callable stands for, if it is a custom one that returns tensors,
    and has a single kernel: a Python function that composes it of other ops.
    """
    if not is_extension(func):
        return None
    if isinstance(func, torch._ops.OpOverloadPacket):
        if len(overloads := func.overloads()) != 1:
            return None
        func = getattr(func, overloads[0])
    stem = func.name().replace("::", "/")
    is_python = any(f"{stem}/{key}" in torch.library._impls for key in _COMPOSITE_KEYS)
    if not is_python or torch._C._dispatch_dump(func.name()).count(" :: ") != 1:
        return None
    results = {str(result.type) for result in func._schema.returns}
    return func if results <= {"Tensor", "List[Tensor]"} else None


def is_silent(op: object) -> bool:
    return str(op).startswith("profiler.")


def is_pure_script(function: object) -> bool:
    """Whether it is a TorchScript function or method in which no branch writes, prints or leaves
    ATen.
    """
    if not isinstance(function, torch._C.ScriptFunction | torch._C.ScriptMethod):
        return False
    with torch._C._DisableTorchDispatch():  # printing a constant runs ops
        text = str(function.inlined_graph)  # type: ignore[union-attr]
    kinds = set(re.findall(r"\b(\w+::\w+)[(\[]", text))
    is_effect = (
        (kind.endswith("_") and not kind.endswith("__")) or kind in _SCRIPT_EFFECTS
        for kind in kinds
    )
    # Python, or a module's list, which it may edit.
    if re.search(r" = \^|(\[\]|Dict\().* = prim::GetAttr", text):
        return False
    return not any(is_effect) and not any(is_extension(kind.replace("::", ".")) for kind in kinds)
