"""Builds the extensions under test, once for each version of their source."""

import hashlib
import importlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind
import pytest
import torch

SOURCES = Path(__file__).parent / "extensions"
TORCH = Path(torch.__file__).parent
NANOBIND = Path(nanobind.__file__).parent
NANOBIND_PATHS = [f"-I{NANOBIND / part}" for part in ("include", "src", "ext/robin_map/include")]
PYBIND11_PATHS = [f"-I{TORCH / 'include'}", f"-I{sys.prefix}/include"]  # pip's, and conda's
COMMANDS = {
    "plain_ops": ["cc", SOURCES / "plain_ops.c"],
    "pybind11_ops": ["c++", "-std=c++17", *PYBIND11_PATHS, SOURCES / "bound_ops.cpp"],
    "nanobind_ops": ["c++", "-std=c++17", "-DNANOBIND", *NANOBIND_PATHS, SOURCES / "bound_ops.cpp"],
}
SHARED = ["-shared", "-fPIC", "-fvisibility=hidden", f"-I{sysconfig.get_path('include')}"]
LINK_TORCH = [f"-L{TORCH / 'lib'}", "-Wl,--no-as-needed", "-lc10"]


@pytest.fixture(scope="session")
def built():
    """The folder that holds the extensions. It is on sys.path."""
    versions = (
        [source.read_text() for source in sorted(SOURCES.iterdir())],
        sys.version,
        nanobind.__version__,
    )
    key = hashlib.sha256(repr((versions, torch.__version__)).encode()).hexdigest()[:16]
    folder = Path(__file__).parents[2] / "build" / f"test-extensions-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, command in COMMANDS.items():
        if not (library := folder / f"{name}.so").exists():
            scratch = library.with_suffix(f".{os.getpid()}")
            subprocess.run([*command, *SHARED, *LINK_TORCH, "-o", scratch], check=True)
            scratch.replace(library)
    sys.path.insert(0, str(folder))
    return folder


@pytest.fixture(scope="session")
def cython_caller(built):
    if not (library := built / "cython_caller.so").exists():
        source, scratch = (built / f"cython_caller.{os.getpid()}.{suffix}" for suffix in ("c", "o"))
        subprocess.run(
            [sys.executable, "-m", "cython", "-3", SOURCES / "cython_caller.pyx", "-o", source],
            check=True,
        )
        subprocess.run(["cc", source, *SHARED, "-o", scratch], check=True)
        scratch.replace(library)
        importlib.invalidate_caches()
    return importlib.import_module("cython_caller")


@pytest.fixture(scope="session")
def plain_ops(built):
    return importlib.import_module("plain_ops")


@pytest.fixture(scope="session", params=["pybind11_ops", "nanobind_ops"])
def bound_ops(request, built):
    return importlib.import_module(request.param)
