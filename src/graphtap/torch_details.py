"""What differs between the versions of torch that graphtap supports, and probes of the behaviour
that replay rests on.

tests/torch_inventory.py lists every private name of torch's that graphtap uses.
"""

import ctypes
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import ClassMethodDescriptorType, FunctionType
from typing import Any

import torch

from graphtap import _C
from graphtap.errors import warn_of_fallback
from graphtap.signals import reraise_interrupt


@cache
def obstacle() -> str | None:
    """Why no program can be replayed on this torch, if none can. It warns the first time."""
    probes = {
        "a TensorGuards that tells tensors apart": _guards_tell_tensors_apart,
        "version counters that can be set": _versions_can_be_set,
        "one Python object for each storage": _views_share_a_storage_object,
        "a Function.apply that has a frame, or can be given one": _functions_have_frames,
    }
    for behaviour, probe in probes.items():
        if not _succeeds(probe):
            cause = f"torch {torch.__version__} lacks {behaviour}"
            warn_of_fallback(
                f"{cause}, so programs run as plain Python. Use a version "
                "that graphtap's README names"
            )
            return cause
    return None


@cache
def warn_if_without_openmp() -> None:
    """The executor finds that out too, but cannot say so."""
    if not hasattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel"):
        warn_of_fallback("This build of torch has no OpenMP, so native kernels run on one thread")


def _succeeds(probe: Callable[[], bool]) -> bool:
    try:
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.inference_mode(False),
        ):
            return probe()
    except Exception as error:
        reraise_interrupt(error)
        return False


def _guards_tell_tensors_apart() -> bool:
    x = torch.empty(2, 3, dtype=torch.float32)
    guards: Any = torch._C._dynamo.guards
    check = guards.TensorGuards(
        x, dynamic_dims_sizes=[[None, 3]], dynamic_dims_strides=[[3, 1]]
    ).check
    others = (
        x[:, :2],
        x.new_empty(3, 2).t(),
        x.new_empty(2, 3, dtype=torch.int32),
        x.detach().requires_grad_(),
    )
    return bool(check(x[:1])) and not any(map(check, others))


def _versions_can_be_set() -> bool:
    torch._C._autograd._unsafe_set_version_counter((x := torch.empty(1),), (5,))
    return x._version == 5


def _views_share_a_storage_object() -> bool:
    return (x := torch.empty(2)).untyped_storage() is x[1:].untyped_storage()


def _functions_have_frames() -> bool:
    with framed_functions():
        return _is_apply_compiled() or hasattr(torch.autograd.Function.apply, "__code__")


def _is_apply_compiled() -> bool:
    # It is from torch 2.14 on.
    return type(vars(torch.autograd.Function)["apply"]) is ClassMethodDescriptorType


def apply_function(cls: type, /, *args: object, **kwargs: object) -> object:
    return _C.call_diverted(cls, args, kwargs)


@contextmanager
def framed_functions() -> Iterator[None]:
    """Meanwhile each call of an autograd.Function has a frame: that of `Function.apply`, or of
    `apply_function`.
    """
    if is_compiled := _is_apply_compiled():
        _C.divert(vars(torch.autograd.Function)["apply"], apply_function)
    try:
        yield
    finally:
        if is_compiled:
            _C.end_diversion()


def undispatched(
    function: Callable[..., object],
    kinds: object,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> tuple[Callable[..., object], tuple[object, ...], dict[str, object]]:
    """A call that runs the body of one of torch's Python functions, though a function
    mode is on.
    """
    # Its public wrapper is in torch.overrides, beneath which nothing is watched.
    # torch 2.10 lacks this.
    if redispatch := getattr(torch._C, "_skip_one_hop_torch_function", None):
        return redispatch, (function, kinds, args, kwargs), {}
    # `callable` is a builtin that the monitor knows, and says no to every tensor and tuple.
    space = function.__globals__ | dict.fromkeys(
        ["has_torch_function", "has_torch_function_unary"], callable
    )
    return FunctionType(function.__code__, space, argdefs=function.__defaults__), args, kwargs


def is_for_lack_of_data(error: Exception) -> bool:
    """Whether a call on fake tensors raised this because it needs to know what they hold."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    unknown = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
    return isinstance(
        error, (GuardOnDataDependentSymNode, fake_tensor.UnsupportedOperatorException, *unknown)
    )


def onnx_assertions_left_to(step: Callable[[Any], object]) -> AbstractContextManager[object]:
    """Meanwhile torch.onnx runs this on the fx module, in place of its pass that drops every
    assertion.
    """
    from unittest import mock

    return mock.patch("torch.onnx._internal.exporter._fx_passes.remove_assertion_nodes", step)


def onnx_without_decomposing() -> AbstractContextManager[object]:
    """Meanwhile torch.onnx skips its own retracing, which is half the time of a large export."""
    from unittest import mock

    step = "torch.onnx._internal.exporter._fx_passes.decompose_with_registry"
    return mock.patch(step, lambda exported, registry: exported)


def onnx_decompositions() -> dict[Any, Callable[..., object]]:
    """How torch.onnx takes apart each op that it has no translation for."""
    from torch.onnx._internal.exporter import _decomp, _registration

    translated = _decomp.get_onnx_implemented_overloads(_registration.ONNXRegistry.from_torchlib())
    return _decomp.create_onnx_friendly_decomposition_table(set(translated))


def onnx_translated_names() -> set[str]:
    """Of the ops that torch.onnx translates, such as `torchvision::nms`."""
    from torch.onnx._internal.exporter import _registration

    known: Any = _registration.ONNXRegistry.from_torchlib().functions
    return {op.name() if hasattr(op, "overloadpacket") else str(op) for op in known}


def recurrent_loops() -> list[AbstractContextManager[object]]:
    """Patches under which torch.export leaves the length of an LSTM's or a GRU's input open."""
    try:
        patches = importlib.import_module("torch.export._patches")
    except ImportError:  # torch 2.10
        return []
    return [
        patches.register_lstm_while_loop_decomposition(),
        patches.register_gru_while_loop_decomposition(),
    ]
