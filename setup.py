"""Builds the C++ extension, against Python.h alone: no torch is needed at build time."""

import runpy
from glob import glob

from setuptools import Extension, setup

try:
    runpy.run_path("src/graphtap/_interpreter.py")
except ImportError as error:
    raise SystemExit(error) from None

extension = Extension(
    "graphtap._C",
    sources=sorted(glob("csrc/*.cpp")),
    depends=sorted(glob("csrc/*.h")),
    extra_compile_args=["-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"],
    language="c++",
)
setup(ext_modules=[extension])
