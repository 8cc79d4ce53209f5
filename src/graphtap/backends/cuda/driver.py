"""All that this backend asks of CUDA. Tests put a driver for a mock accelerator in its place."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

Dim2 = tuple[int, int]
Function = Callable[[int, Dim2, Sequence[int]], None]  # launches (blocks, their shape, arguments)

# Eager rounds after every op, so a product and a sum must not be contracted.
NVRTC_FLAGS = ("--std=c++17", "--fmad=false")


def _checked(results: Sequence[Any]) -> Any:
    """cuda.bindings returns a status first."""
    status, *rest = results
    if status.value:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return rest[0] if rest else None


def compile_for(source: str, capability: tuple[int, int]) -> bytes:
    """A cubin. It needs no GPU."""
    from cuda.bindings import nvrtc

    flags = [flag.encode() for flag in NVRTC_FLAGS]
    flags.append(b"--gpu-architecture=sm_%d%d" % capability)
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status.value:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC failed: {log.decode(errors='replace')[:1000]}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Driver:
    """For one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pool: Any = None
        self._first_graph: Any = None
        self._last_stream: Any = None

    @functools.cached_property
    def _context(self) -> object:
        """The one that torch uses."""
        from cuda.bindings import driver

        _checked(driver.cuInit(0))
        device = _checked(driver.cuDeviceGet(self.device.index))
        return _checked(driver.cuDevicePrimaryCtxRetain(device))

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """A new thread, such as autograd's, has none until one of torch's ops needs it."""
        from cuda.bindings import driver

        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            _checked(driver.cuCtxPopCurrent())

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        """For capturing only. `torch.cuda.Stream()` gives one that the program may get too.

        Nothing must run on it, so that cuBLAS makes its workspace in the pool. Destroying any graph
        frees that workspace, and only the pool keeps the memory for the graphs that are left.
        """
        from cuda.bindings import driver

        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        with self._in_context():
            stream = _checked(driver.cuStreamCreate(flags))
        return torch.cuda.ExternalStream(int(stream), self.device)

    def load(self, source: str, names: Sequence[str]) -> list[Function]:
        from cuda.bindings import driver

        cubin = compile_for(source, torch.cuda.get_device_capability(self.device))
        with self._in_context():
            module = _checked(driver.cuModuleLoadData(cubin))
            found = [_checked(driver.cuModuleGetFunction(module, name.encode())) for name in names]
        return [functools.partial(self._launch, function) for function in found]

    def _launch(self, function: object, blocks: int, shape: Dim2, words: Sequence[int]) -> None:
        """A kernel has one parameter, which is an array of words."""
        from cuda.bindings import driver

        array = (ctypes.c_int64 * len(words))(*words)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(array))
        stream = torch.cuda.current_stream(self.device).cuda_stream
        geometry, address = (blocks, 1, 1, *shape, 1), ctypes.addressof(parameters)
        with self._in_context():
            _checked(driver.cuLaunchKernel(function, *geometry, 0, stream, address, 0))

    def can_capture(self) -> bool:
        """Not while the user captures a graph of their own."""
        with torch.cuda.device(self.device):
            return not torch.cuda.is_current_stream_capturing()

    def settings(self) -> Hashable:
        """What a graph keeps as it was, though ATen would read it on each call."""
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        return (
            matmul.fp32_precision,
            matmul.allow_fp16_reduced_precision_reduction,
            matmul.allow_bf16_reduced_precision_reduction,
            matmul.allow_fp16_reduced_precision_reduction_split_k,
            matmul.allow_bf16_reduced_precision_reduction_split_k,
            matmul.allow_fp16_accumulation,
            torch.backends.cuda.preferred_blas_library(),
            cudnn.enabled,
            cudnn.benchmark,
            cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            cudnn.deterministic,
            torch.are_deterministic_algorithms_enabled(),
        )

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats the work, which is not done now.

        What the work allocates comes from a pool that all graphs share.
        """
        with torch.cuda.device(self.device):
            if self._first_graph is None:
                self._pool = torch.cuda.graph_pool_handle()
            graph = torch.cuda.CUDAGraph()
            # `torch.cuda.graph` would wait for the device, and empty the allocator's cache.
            with torch.cuda.stream(self._side_stream), _without_collecting():
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        # The allocator retires a pool with its last graph, and refuses to use it again.
        self._first_graph = self._first_graph or graph
        return graph.replay

    def take_turn(self) -> None:
        """Makes the current stream wait for the one that last used the pool."""
        stream = torch.cuda.current_stream(self.device)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream

    def release_pool(self) -> None:
        """Once its graphs are dropped."""
        torch.cuda.synchronize(self.device)
        self._first_graph = None
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Garbage may hold a graph or an event, and freeing those can spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# By the type of device.
DRIVERS: dict[str, Callable[[torch.device], Driver]] = {"cuda": Driver}


@functools.cache
def driver_for(device: torch.device) -> Driver:
    return DRIVERS[device.type](device)
