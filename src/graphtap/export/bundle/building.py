"""Writes a bundle's sources, and compiles them into its library."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import Template
from typing import NamedTuple

from graphtap.backends.cpu import sources, toolchain
from graphtap.backends.cpu.cache import Cache, default_folder
from graphtap.compiler.target import KernelSource
from graphtap.errors import ExportError
from graphtap.export.bundle.signature import Signature
from graphtap.export.bundle.weights import WeightsFile
from graphtap.runtime import cores

HERE = Path(__file__).parent
FLAGS = (*sources.COMPILE_FLAGS, "-fvisibility=hidden", "-ffunction-sections")
# Apple's compiler has no OpenMP, so a bundle that it builds runs on one thread.
OPENMP = () if sys.platform == "darwin" else ("-fopenmp",)
LINK_FLAGS = ("-dead_strip",) if sys.platform == "darwin" else ("-s", "-Wl,--gc-sections")


class _Job(NamedTuple):
    source: str
    flags: tuple[str, ...]
    needs: tuple[str, ...]  # the other files that decide its result


def require_compiler() -> None:
    if not toolchain.has_compiler():
        remedy = "Install g++ or clang++, or name one in CXX."
        raise ExportError("exporting a bundle needs a C++ compiler", remedy=remedy)


def write_sources(
    folder: Path,
    signature: Signature,
    functions: Sequence[Sequence[str]],
    kernels: Sequence[KernelSource],
    weights: WeightsFile,
) -> None:
    headers = sorted({header for kernel in kernels for header in kernel.headers})
    library = sources.files_behind(*headers, "team.h")
    shutil.copytree(HERE / "runtime", folder / "src", copy_function=shutil.copyfile)
    for name in library:
        shutil.copyfile(sources.KERNELS / name, folder / "src" / name)
    shutil.copyfile(HERE / "loader.py", folder / "model.py")
    (folder / "model.json").write_text(signature.as_json())
    (folder / "src/kernels.cpp").write_text(_kernels_file(kernels, headers))
    values = signature.substitutions() | {
        "functions": "\n\n".join("\n".join(lines) for lines in functions),
        "weights_start": weights.start,
        "weights_bytes": weights.bytes,
        "weights_checksum": weights.checksum,
        "units": " ".join(f"src/{name}" for name in sources.units_behind(*headers)),
        "flags": ";".join(FLAGS),
        "unit_flag": sources.UNIT_FLAG,
        "generated_flag": sources.GENERATED_FLAG,
        **{name: " ".join(flags) for name, flags in sources.INSTRUCTION_SETS.items()},
    }
    files = {"header": f"{signature.name}.h", "program": "src/program.cpp"}
    files |= {"example": "example.c", "cmake": "CMakeLists.txt"}
    for template, name in files.items():
        text = (HERE / "templates" / f"{template}.in").read_text()
        (folder / name).write_text(Template(text).substitute(values))


def _kernels_file(kernels: Sequence[KernelSource], headers: Sequence[str]) -> str:
    names = [f"kernel{number}" for number in range(len(kernels))]
    functions = [
        toolchain.function_source(name, kernel.text, "static")
        for name, kernel in zip(names, kernels)
    ]
    lines = [
        "// The model's kernels. This is compiled for each instruction set, with `gt` renamed.",
        "#include <stdint.h>",
        *(f'#include "{header}"' for header in headers),
        "namespace gt {",
        *functions,
        "using Kernel = int(const int64_t*, int, int);",
        f"extern Kernel* const kernels[] = {{{', '.join([*names, 'nullptr'])}}};",
        "}",
    ]
    return "\n".join(lines) + "\n"


def build(folder: Path, library: str) -> None:
    """As the bundle's CMakeLists.txt does. Objects that an earlier export made are reused."""
    src = folder / "src"
    own = ("kernels.cpp", "program.cpp", "runtime.cpp")
    units = sorted(path.name for path in src.glob("*.cpp") if path.name not in own)
    # Of a function that several objects define, the linker keeps the first. So that is portable.
    sets = ["portable", "avx2", "avx512"] if platform.machine() == "x86_64" else ["portable"]
    runtime = ("runtime.h", "numbers.h")
    jobs = [_Job("runtime.cpp", OPENMP, runtime), _Job("program.cpp", ("-O1",), runtime)]
    for name in sets:
        flags = (*sources.INSTRUCTION_SETS[name], f"-Dgt=gt_{name}")
        jobs.append(_Job("kernels.cpp", (*flags, sources.GENERATED_FLAG), ()))
        jobs += [_Job(unit, (*flags, sources.UNIT_FLAG), ()) for unit in units]
    cache = Cache(default_folder())
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(cores.available()) as pool:
        try:
            objects = list(pool.map(lambda job: _object(job, src, Path(scratch), cache), jobs))
        finally:
            pool.shutdown(cancel_futures=True)
        _run(["-shared", *OPENMP, *LINK_FLAGS, *objects, "-o", folder / library], Path(scratch))
    cache.trim()


def _object(job: _Job, src: Path, scratch: Path, cache: Cache) -> Path:
    texts = [(src / name).read_text() for name in (job.source, *job.needs)]
    texts += [
        header.read_text() for header in src.parent.glob("*.h") if job.source == "program.cpp"
    ]
    flags = (*FLAGS, *job.flags)
    key = sources.digest(toolchain.compiler(), sources.namespace(flags), platform.libc_ver(), texts)
    made = scratch / f"{key}.o"
    if found := cache.find(key):
        return Path(shutil.copyfile(found, made))
    _run([*flags, "-c", src / job.source, "-o", made], scratch)
    with made.open("ab") as file:
        file.write(key.encode())  # an entry of the cache holds its own name
    cache.add(made, [key])
    return made


def _run(arguments: Sequence[str | Path], scratch: Path) -> None:
    command = [*toolchain.compiler(), *arguments]
    environment = os.environ | {"TMPDIR": str(scratch), "LC_ALL": "C"}
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=environment
    )
    if done.returncode:
        lines = done.stderr.splitlines() or ["it said nothing"]
        first = next((line for line in lines if "error" in line), lines[0])
        raise ExportError(f"{command[0]} could not build the bundle: {first[:300]}")
