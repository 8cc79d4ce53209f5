"""Builds the C++ extension, against Python.h alone, and the kernel library. Neither needs torch."""

import os
import runpy
import shlex
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

try:
    runpy.run_path("src/graphtap/_interpreter.py")
except ImportError as error:
    raise SystemExit(error) from None


class BuildWithKernels(build_ext):
    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath("graphtap._C")).parent
        sources = runpy.run_path("src/graphtap/backends/cpu/sources.py")
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        sources["prebuild"](compiler, package / "backends/cpu/prebuilt")


extension = Extension(
    "graphtap._C",
    sources=sorted(glob("csrc/*.cpp")),
    depends=[*sorted(glob("csrc/*.h")), "src/graphtap/backends/cpu/kernels/team.h"],
    extra_compile_args=["-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"],
    language="c++",
)
setup(ext_modules=[extension], cmdclass={"build_ext": BuildWithKernels})
