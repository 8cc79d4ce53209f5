"""All that graphtap relies on in torch beyond its public API and its ATen ops, and what differs between its versions.

Each part is checked before it is first used. Where torch has changed, graphtap warns once and does without that part.
"""

import ctypes
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from types import ClassMethodDescriptorType, FunctionType, ModuleType
from typing import Any

import torch

from graphtap import _C
from graphtap.errors import GraphtapError, warn_of_fallback
from graphtap.signals import reraise_interrupt

# Owners that no dotted name leads to.
_SAMPLES: dict[str, Callable[[], Any]] = {
    "op": lambda: torch.ops.aten.add.Tensor,
    "module": torch.nn.Module,
    "storage": torch.UntypedStorage,
    "library": lambda: ctypes.CDLL(torch._C.__file__),
}


@dataclass
class Part:
    without: str  # what happens without it
    names: dict[str, str]  # from "owner: its members" to what they are for
    behaviours: dict[str, Callable[[], bool]] = field(default_factory=dict)
    _has_warned: bool = False

    def members(self) -> list[tuple[str, str]]:
        return [(owner, name) for owner, names in (row.split(": ") for row in self.names) for name in names.split()]

    def lacks(self) -> Iterator[str]:
        yield from (f"{owner}.{name}" for owner, name in self.members() if not _succeeds(_has, owner, name))
        yield from (text for text, test in self.behaviours.items() if not _succeeds(_undisturbed, test))

    @cached_property
    def fault(self) -> str | None:
        lack = next(self.lacks(), None)
        return lack and f"torch {torch.__version__} lacks {lack}, so {self.without}"

    def holds(self) -> bool:
        """The first time that it does not, this warns."""
        if self.fault and not self._has_warned:
            self._has_warned = True
            warn_of_fallback(f"{self.fault}. {_REMEDY}")
        return not self.fault

    def require(self) -> None:
        if self.fault:
            raise GraphtapError(self.fault, remedy=_REMEDY)


_REMEDY = "Upgrade graphtap, or use a version of torch that its README names."


def _has(owner: str, name: str) -> bool:
    root, *path = f"{owner}.{name}".split(".")
    thing = torch if root == "torch" else _SAMPLES[root]()
    for part in path:
        is_unloaded = isinstance(thing, ModuleType) and not hasattr(thing, part)
        thing = importlib.import_module(f"{thing.__name__}.{part}") if is_unloaded else getattr(thing, part)
    return True


def _succeeds(test: Callable[..., bool], *args: Any) -> bool:
    try:
        return test(*args)
    except Exception as error:
        reraise_interrupt(error)
        return False


def _undisturbed(test: Callable[[], bool]) -> bool:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        return test()


def _guards_tell_tensors_apart() -> bool:
    x = torch.empty(2, 3, dtype=torch.float32)
    guards: Any = torch._C._dynamo.guards
    check = guards.TensorGuards(x, dynamic_dims_sizes=[[None, 3]], dynamic_dims_strides=[[3, 1]]).check
    others = x[:, :2], x.new_empty(3, 2).t(), x.new_empty(2, 3, dtype=torch.int32), x.detach().requires_grad_()
    return bool(check(x[:1])) and not any(map(check, others))


def _versions_can_be_set() -> bool:
    torch._C._autograd._unsafe_set_version_counter((x := torch.empty(1),), (5,))
    return x._version == 5


def _views_share_a_storage_object() -> bool:
    return (x := torch.empty(2)).untyped_storage() is x[1:].untyped_storage()


def _functions_have_frames() -> bool:
    with framed_functions():
        return _is_apply_compiled() or hasattr(torch.autograd.Function.apply, "__code__")


CORE = Part(
    "compiled programs run as plain Python, and nothing can be captured",
    {
        "torch._C: _push_on_torch_function_stack _pop_torch_function_stack _len_torch_function_stack": "our mode",
        "torch._C: _push_on_torch_dispatch_stack _pop_torch_dispatch_stack _len_torch_dispatch_stack": "our mode",
        "torch._C: _get_function_stack_at _get_dispatch_stack_at _set_grad_enabled": "tidying up after Ctrl-C",
        "torch.utils._python_dispatch: TorchDispatchMode": "seeing ATen ops",
        "torch._C: DisableTorchFunction _DisableTorchDispatch _DisableFuncTorch _DisableAutocast": "working unseen",
        "torch._C: _has_torch_function _has_torch_function_unary _has_torch_function_variadic": "keeping fast paths",
        "torch._C: _disabled_torch_function_impl DisableTorchFunctionSubclass": "tensor subclasses",
        "torch._C: TensorBase _VariableFunctions _nn _linalg _fft _special _sparse _nested": "naming torch's functions",
        "torch._C: ScriptFunction ScriptMethod _to_dlpack": "calls of which no mode hears",
        "torch._C: _has_storage _group_tensors_by_device_and_dtype _InferenceMode _functorch": "calls that only read",
        "torch: _tensor_classes": "knowing constructors such as LongTensor",
        "torch._ops: OpOverload OpOverloadPacket OperatorBase _OpNamespace": "knowing ops",
        "op: _schema _op _op_dk": "what an op writes; calling it with no Python frame, or taking it apart",
        "torch._C: DispatchKey _dispatch_has_kernel _dispatch_has_computed_kernel_for_dispatch_key": "an op's kernels",
        "torch._C: _is_any_autocast_enabled _is_torch_function_enabled _get_deterministic_algorithms": "guards",
        "torch._C: _get_mkldnn_enabled _get_cudnn_enabled _get_flash_sdp_enabled _get_math_sdp_enabled": "guards",
        "torch._C: _get_mem_efficient_sdp_enabled _get_cudnn_sdp_enabled _get_sdp_priority_order": "guards",
        "torch._C: _will_engine_execute_node": "which gradients are wanted",
        "torch._C: _nn _linalg _fft _special _sparse _nested": "finding the original of a patched function",
        "torch.library: _impls": "noticing overridden kernels",
        "torch._tensor_str: PRINT_OPTS": "noticing print options that the program sets",
        "torch.Tensor: _use_count": "telling whether a leaf has an autograd node",
        "torch._C: _set_sdp_use_flash _set_sdp_use_math": "attention inside sdpa_kernel",
        "torch.overrides: _get_current_function_mode_stack": "hiding our mode from checkpoint",
        "torch._C: _is_tracing _are_functorch_transforms_active": "standing aside for other tools",
        "torch.autograd.forward_ad: _current_level": "standing aside for forward-mode differentiation",
        "torch._C._autograd: _top_saved_tensors_default_hooks": "standing aside for hooks on saved tensors",
        "torch._C._dynamo.eval_frame: get_eval_frame_callback": "knowing whether torch.compile is running",
        "torch._C._dynamo.guards: TensorGuards": "guarding all tensors in one call",
        "torch._C._autograd: _get_sequence_nr _get_current_graph_task_keep_graph": "following backward",
        "torch._C: _current_autograd_node _current_graph_task_id _FunctionBase _ImperativeEngine": "following backward",
        "torch.autograd.Function: _backward_cls _backward_cls._forward_cls": "the class of a Function's grad_fn",
        "torch._C._functions.SinBackward0: _sequence_nr _raw_saved_self": "a step's forward, and what it saved",
        "torch.Tensor: _grad _backward_hooks _post_accumulate_grad_hooks _make_subclass": "guards on leaves",
        "torch.Tensor: _version": "noticing writes",
        "torch._C._autograd: _unsafe_set_version_counter": "leaving version counters as eager does",
        "storage: _cdata": "telling whether tensors share memory",
        "module: _call_impl _modules _parameters _buffers _replicate_for_data_parallel": "modules' calls and names",
        "torch._subclasses.fake_tensor: FakeTensor FakeTensorMode": "the layouts of lowered ops",
        "torch._dispatch.python: enable_python_dispatcher": "the layouts of lowered ops",
        "torch.fx._lazy_graph_module: _LazyGraphModule": "a graph whose code is written only if it is called",
        "library: _ZN3c1013IsNUMAEnabledEv": "telling whether a library links torch",
    },
    {
        "a TensorGuards that tells tensors apart": _guards_tell_tensors_apart,
        "version counters that can be set": _versions_can_be_set,
        "one Python object for each storage": _views_share_a_storage_object,
        "a Function.apply that has a frame, or can be given one": _functions_have_frames,
    },
)

# csrc/executor_torch.h also checks that a tensor's Python object holds the pointer that is its `_cdata`.
NATIVE = Part(
    "graphs run on ATen, without native kernels",
    {
        "library: torch_get_const_data_ptr torch_get_mutable_data_ptr": "a tensor's memory",
        "library: aoti_torch_get_dim aoti_torch_get_numel aoti_torch_get_sizes aoti_torch_get_strides": "its layout",
        "library: aoti_torch_grad_mode_is_enabled aoti_torch_grad_mode_set_enabled torch_get_num_threads": "settings",
        "torch.Tensor: _cdata": "finding the handle that those functions take",
        "torch._C._dynamo.guards: _empty_strided_cpu _reinterpret_tensor": "making outputs without the dispatcher",
        "torch._C: _increment_version _WeakTensorRef": "telling of writes, and noticing those to frozen weights",
    },
)

THREADS = Part(
    "native kernels run on one thread",
    {"library: GOMP_parallel omp_get_thread_num omp_get_num_threads omp_get_max_threads": "torch's own thread pool"},
)

# Checking these two imports Dynamo, as using them does.
SYMBOLIC = Part(
    "calls whose sizes vary are made one by one",
    {
        "torch.fx.experimental.symbolic_shapes: ShapeEnv DimDynamic SYMPY_INTERP": "symbolic sizes",
        "torch._dynamo.source: ConstantSource": "naming a symbol",
        "torch.utils._sympy.functions: FloorDiv CleanDiv Mod PythonMod PowByNatural Max Min": "arithmetic on sizes",
        "torch.utils._sympy.printers: PythonPrinter": "conditions on sizes, as code",
    },
    {"SymNode._expr": lambda: "_expr" in torch.fx.experimental.sym_node.SymNode.__init__.__code__.co_names},
)

EXPORT = Part(
    "graphs cannot be exported",
    {
        "torch: _check _assert_async": "the conditions that a file holds under",
        "torch: _native_multi_head_attention _transformer_encoder_layer_fwd": "fused calls to take apart",
        "torch: _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned": "fused calls to take apart",
        "torch._decomp: decomposition_table": "ops that a converter lacks",
        "torch._subclasses.fake_tensor: DataDependentOutputException DynamicOutputShapeException": "caught errors",
        "torch._subclasses.fake_tensor: UnsupportedOperatorException": "caught errors",
        "op: _dispatch_cache": "making the patches of `recurrent_loops` take effect",
        "torch.fx.experimental._config: backed_size_oblivious": "dynamic dimensions that may be 1",
        "torch.utils._sympy.value_ranges: ValueRanges bound_sympy": "the bounds of dimensions",
    },
)

# Checking this imports onnxscript.
ONNX = Part(
    "graphs cannot be exported to ONNX",
    {
        "torch.onnx._internal.exporter._fx_passes: remove_assertion_nodes": "keeping the file's checks",
        "torch.onnx._internal.exporter._registration: ONNXRegistry": "which ops are translated",
        "torch.onnx._internal.exporter._decomp: get_onnx_implemented_overloads": "which ops are translated",
        "torch.onnx._internal.exporter._decomp: create_onnx_friendly_decomposition_table": "taking the others apart",
    },
)

# These need no check, since the code that looks for each copes with its absence. Only the tests read this.
OPTIONAL = Part(
    "a call is not replayed, or is recorded in less detail",
    {
        "torch._C: _log_api_usage_once _get_tracing_state _is_fwd_grad_enabled": "known builtins",
        "torch._C: _get_dispatch_mode _is_torch_function_mode_enabled": "known builtins",
        "torch._C: _skip_one_hop_torch_function": "running backward under our mode",
        "torch._C: _get_warnAlways _get_deterministic_algorithms_warn_only _get_default_device": "guards",
        "torch._C: _get_deterministic_fill_uninitialized_memory _get_math_sdp_allow_fp16_bf16_reduction": "guards",
        "torch._C: _get_autograd_fallback_mode _is_grad_layout_enforcement_enabled _get_miopen_immediate": "guards",
        "torch._C: _get_fa3_sdp_enabled _get_overrideable_sdp_enabled": "guards",
        "torch._C._nn: _parse_to": "a known builtin",
        "torch._C._functorch: unwrap_if_dead is_functorch_wrapped_tensor is_batchedtensor": "known builtins",
        "torch._C._functorch: peek_interpreter_stack": "a known builtin",
        "torch._C._dynamo.eval_frame: set_eval_frame set_skip_guard_eval_unsafe": "known builtins",
        "torch.autograd.Variable._execution_engine: run_backward is_checkpoint_valid": "known builtins",
        "torch._C: _stash_obj_in_tls _remove_obj_from_tls": "known builtins",
        "torch.Tensor: _typed_storage": "memory that leaves our sight",
        "torch.Tensor: _make_wrapper_subclass _dtensor__new__ _reduce_ex_internal": "what a saved graph may not call",
        "torch.Tensor: _view_func _view_func_unsafe _rev_view_func_unsafe": "what a saved graph may not call",
        "torch.utils._python_dispatch: TorchDispatchMode": "keeping Dynamo unimported, by `_should_skip_dynamo`",
        "torch._subclasses.fake_tensor: FakeTensorMode": "the same, by presetting the fields that FakeTensor reads",
        "torch.optim.Optimizer: profile_hook_step zero_grad": "the frames that mark the optimizer's phase",
        "torch._dynamo.eval_frame: _stance": "what torch.compile reads while it is told to stand aside",
        "torch._dynamo.mutation_guard: GenerationTracker": "bookkeeping that is not watched",
        "torch._dynamo.utils: ExactWeakKeyDictionary": "bookkeeping that is not watched",
        "torch: _ops _library.simple_registry overrides autograd.profiler": "files that are not watched",
        "torch._dynamo.backends.common: aot_autograd": 'torch.compile(backend="graphtap"), which alone would fail',
        "torch.fx: node._get_qualified_name graph._is_from_torch": "spelling a call by its name in an fx graph",
    },
)


def _is_apply_compiled() -> bool:
    return type(vars(torch.autograd.Function)["apply"]) is ClassMethodDescriptorType  # from torch 2.14 on


def apply_function(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return _C.call_diverted(cls, args, kwargs)


@contextmanager
def framed_functions() -> Iterator[None]:
    """Meanwhile each call of an autograd.Function has a frame: that of `Function.apply`, or of `apply_function`."""
    if is_compiled := _is_apply_compiled():
        _C.divert(vars(torch.autograd.Function)["apply"], apply_function)
    try:
        yield
    finally:
        if is_compiled:
            _C.end_diversion()


def undispatched(function: Any, kinds: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """A call that runs the body of one of torch's Python functions, though a function mode is on."""
    # Its public wrapper is in torch.overrides, beneath which nothing is watched.
    if redispatch := getattr(torch._C, "_skip_one_hop_torch_function", None):  # which torch 2.10 lacks
        return redispatch, (function, kinds, args, kwargs), {}
    # `callable` is a builtin that the monitor knows, and says no to every tensor and tuple.
    space = function.__globals__ | dict.fromkeys(["has_torch_function", "has_torch_function_unary"], callable)
    return FunctionType(function.__code__, space, argdefs=function.__defaults__), args, kwargs


def is_for_lack_of_data(error: Exception) -> bool:
    """Whether a call on fake tensors raised this because it needs to know what they hold."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    unknown = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
    return isinstance(error, (GuardOnDataDependentSymNode, fake_tensor.UnsupportedOperatorException, *unknown))


def onnx_assertions_left_to(step: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Meanwhile torch.onnx runs this on the fx module, in place of its pass that drops every assertion."""
    from unittest import mock

    return mock.patch("torch.onnx._internal.exporter._fx_passes.remove_assertion_nodes", step)


def onnx_decompositions() -> dict[Any, Callable[..., Any]]:
    """How torch.onnx takes apart each op that it has no translation for."""
    from torch.onnx._internal.exporter import _decomp, _registration

    translated = _decomp.get_onnx_implemented_overloads(_registration.ONNXRegistry.from_torchlib())
    return _decomp.create_onnx_friendly_decomposition_table(set(translated))


def recurrent_loops() -> list[Any]:
    """Patches under which torch.export leaves the length of an LSTM's or a GRU's input open."""
    try:
        patches = importlib.import_module("torch.export._patches")
    except ImportError:  # torch 2.10
        return []
    return [patches.register_lstm_while_loop_decomposition(), patches.register_gru_while_loop_decomposition()]
