"""Makes mock.cpp this process's accelerator, for good. Its name is "mock"."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path
from types import ModuleType

import torch
from torch.utils import cpp_extension

SOURCE = Path(__file__).with_suffix(".cpp")


def build():
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__file__.encode()).hexdigest()[:16]
    library = SOURCE.parents[2] / "build" / f"mock-{torch.__version__}-{key}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        folders = [f"-isystem{path}" for path in cpp_extension.include_paths()]
        folders += [f"-L{path}" for path in cpp_extension.library_paths()]
        flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *folders]
        subprocess.run(["c++", *flags, SOURCE, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
        partial.replace(library)
    return library


@functools.cache
def install():
    library = ctypes.CDLL(build())
    module = ModuleType("torch.mock")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        device=torch.accelerator.device_index,
        synchronize=torch.accelerator.synchronize,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        # Its kernels draw from the CPU's generator.
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    torch.utils.rename_privateuse1_backend("mock")
    torch._register_device_module("mock", module)
    return library


def waits():
    return ctypes.c_int64.in_dll(install(), "mock_waits").value


def ops_on(stream):
    return (ctypes.c_int64 * 64).in_dll(install(), "mock_ops_on_stream")[stream.stream_id]
