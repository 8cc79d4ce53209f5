"""Finds a C++ compiler, and turns kernels into addresses: from memory, the cache, or compiling."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from graphtap.backends.cpu import sources
from graphtap.backends.cpu.cache import Cache, default_folder
from graphtap.backends.cpu.sources import FLAGS, INSTRUCTION_SETS, KERNELS, digest
from graphtap.errors import warn_of_fallback
from graphtap.runtime import cores
from graphtap.runtime.exclusion import exclusively
from graphtap.runtime.interrupts import interrupts
from graphtap.signals import reraise_interrupt

TIMEOUT = 120.0  # seconds for a compiler run, and a tenth more for each kernel in it
KERNELS_PER_RUN = 4  # fewer do not repay starting another compiler

_addresses: dict[str, int] = {}  # by key
_failed: set[tuple[str, ...]] = set()
_is_in_background = False


@dataclass
class _Spare:
    folder: str | None = None
    owner: tempfile.TemporaryDirectory[str] | None = None  # removes it at exit


_spare = _Spare()


class CompilerError(Exception):
    """The compiler is missing, or cannot build anything."""


class _Job(NamedTuple):
    source: str
    keys: list[str]
    is_unit: bool  # a .cpp file of the library, whose functions the generated kernels call


def instruction_set() -> str:
    """The best that torch uses here, which obeys ATEN_CPU_CAPABILITY. GRAPHTAP_ISA can lower it."""
    names = list(INSTRUCTION_SETS)
    best, asked = (
        torch.backends.cpu.get_cpu_capability().lower(),
        os.environ.get("GRAPHTAP_ISA", "").lower(),
    )
    if asked and asked not in names:
        message = f"GRAPHTAP_ISA={asked!r} is ignored: it must be one of {', '.join(names)}"
        warn_of_fallback(message)
    return max(
        best if best in names else "portable",
        asked if asked in names else names[0],
        key=names.index,
    )


def compiler() -> tuple[str, ...]:
    chosen = os.environ.get("CXX") or next(filter(shutil.which, ("g++", "clang++")), "c++")
    return _words(chosen)


def _words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError:  # a quotation mark is part of a name
        return (text,)


def is_available() -> bool:
    return compiler() not in _failed


def has_compiler() -> bool:
    return is_available() and bool(compiler()) and shutil.which(compiler()[0]) is not None


def require_compiler() -> None:
    if not is_available():
        raise CompilerError("the compiler has failed before")
    _command()


def give_up(error: CompilerError) -> None:
    if not is_available():  # another thread has said so
        return
    _failed.add(compiler())
    remedy = "Install g++ or clang++, or name one in CXX"
    message = f"Graphs run on ATen, without native kernels: {error}. {remedy}"
    warn_of_fallback(message)


def _flags() -> tuple[str, ...]:
    own = [word for word in _words(os.environ.get("CXX", "")) if word.startswith("-")]
    extra = _words(os.environ.get("GRAPHTAP_CXXFLAGS", ""))
    return (*own, *FLAGS, *INSTRUCTION_SETS[instruction_set()], *extra)


@functools.cache
def _salt(flags: tuple[str, ...]) -> str:
    """Of every key. The compiler plays no part, so that a warm cache serves where there is none."""
    is_for_this_model = any(flag.endswith("=native") for flag in flags)
    processor = _processor() if is_for_this_model else None
    return digest(sources.namespace(flags), processor, platform.libc_ver())


def _command() -> tuple[str, ...]:
    program, *arguments = compiler() or ("",)
    if (path := shutil.which(program)) is None:
        raise CompilerError(f"no C++ compiler was found as {shlex.join(compiler())!r}")
    flags = _flags()
    arguments += [flag for flag in flags if flag not in arguments]
    return (path, *arguments, f"-Dgt={sources.namespace(flags)}")


def _processor() -> object:
    """What -march=native depends on."""
    return (
        dict(torch.cpu.get_capabilities())
        if hasattr(torch.cpu, "get_capabilities")
        else platform.uname()
    )


def function_source(name: str, body: str, linkage: str = 'extern "C"') -> str:
    signature = f"{linkage} int {name}(const int64_t* args, int thread, int threads)"
    return f"{signature} {{\n  bool bad = false;\n{body}\n  return bad;\n}}"


class _Wanted:
    """Kernels, and the units of the library that they call, each with its key."""

    def __init__(self, kernels: Mapping[str, Sequence[str]]) -> None:
        salt = _salt(_flags())
        included = sorted({header for headers in kernels.values() for header in headers})
        self.headers = kernels
        self.units = {name: digest(salt, name) for name in sources.units_behind(*included)}
        # Kernels share a library, which loads only if the units that any of them calls are loaded.
        self.keys = {
            body: digest(salt, body, headers, *self.units) for body, headers in kernels.items()
        }

    def not_loaded(self) -> list[str]:
        keys = (*self.units.values(), *self.keys.values())
        return [key for key in keys if key not in _addresses]


def load(kernels: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """The address of the function for each body, given the headers that it needs."""
    wanted = _Wanted(kernels)
    with exclusively():
        _open_prebuilt(wanted)
        # A cache may lose a file, or lie where nothing may be executed.
        for caches in (_caches(), [Cache(None)]):
            try:
                _provide(wanted, caches)
                return {body: _addresses[key] for body, key in wanted.keys.items()}
            except subprocess.TimeoutExpired:
                cause = f"{_command()[0]} did not finish in {TIMEOUT:.0f} seconds"
                raise CompilerError(cause) from None
            except (OSError, AttributeError) as error:
                reraise_interrupt(error)
                failure = CompilerError(f"{_command()[0]} gave no usable library ({error})")
    raise failure


def load_if_built(kernels: Mapping[str, Sequence[str]]) -> bool:
    """Whether `load` will find them all without a compiler."""
    wanted, caches = _Wanted(kernels), _caches()
    with exclusively():
        _open_prebuilt(wanted)
        paths = {key: _find(key, caches) for key in wanted.not_loaded()}
        if None in paths.values():
            return False
        try:
            _open(paths, wanted, caches)
        except (OSError, AttributeError) as error:
            reraise_interrupt(error)
            return False
    return True


def spare_folder() -> str | None:
    """Where another process can leave kernels for this one, if the cache cannot be written."""
    folder = Cache(default_folder()).path
    if _spare.folder is None and not (folder and os.access(folder, os.W_OK)):
        with contextlib.suppress(OSError):
            _spare.owner = tempfile.TemporaryDirectory(prefix="graphtap-")
            _spare.folder = _spare.owner.name
    return _spare.folder


def use_spare_folder(folder: str | None) -> None:
    _spare.folder = folder


def _caches() -> list[Cache]:
    """The last gets what is built."""
    caches = [Cache(default_folder())]
    return [*caches, Cache(Path(_spare.folder))] if _spare.folder else caches


def _find(key: str, caches: Sequence[Cache]) -> Path | None:
    return next(filter(None, (cache.find(key) for cache in caches)), None)


def _provide(wanted: _Wanted, caches: Sequence[Cache]) -> None:
    paths = {key: _find(key, caches) for key in wanted.not_loaded()}
    absent = {key for key, path in paths.items() if path is None}
    jobs = [_unit_job(name, key) for name, key in wanted.units.items() if key in absent]
    bodies = {body: key for body, key in wanted.keys.items() if key in absent}
    jobs += _kernel_jobs(bodies, wanted.headers)
    with contextlib.ExitStack() as stack:
        for job, library in _build(jobs, stack):
            caches[-1].add(library, job.keys)
            paths.update({key: caches[-1].find(key) or library for key in job.keys})
        _open(paths, wanted, caches)
    if jobs:
        caches[-1].trim()


def _open_prebuilt(wanted: _Wanted) -> None:
    """A unit that is missing, or was built for another system, is compiled like any kernel."""
    for unit, key in wanted.units.items():
        if key not in _addresses:
            path = sources.PREBUILT / sources.prebuilt_name(unit, _flags())
            try:
                ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
                _addresses[key] = 0  # only its functions are called, by their names
            except OSError as error:
                reraise_interrupt(error)


def _open(paths: Mapping[str, Path | None], wanted: _Wanted, caches: Sequence[Cache]) -> None:
    for key, path in paths.items():
        try:
            _addresses[key] = _address(str(path), key, shared=key in wanted.units.values())
        except (OSError, AttributeError):
            for cache in caches:
                cache.remove(key)  # or every later process would stumble over it
            raise


def _address(path: str, key: str, *, shared: bool) -> int:
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL if shared else ctypes.RTLD_LOCAL)
    return ctypes.cast(getattr(library, f"kernel_{key}"), ctypes.c_void_p).value or 0


def _unit_job(name: str, key: str) -> _Job:
    return _Job(f'#include "{name}"\nextern "C" void kernel_{key}() {{}}', [key], True)


def _kernel_jobs(keys: Mapping[str, str], headers: Mapping[str, Sequence[str]]) -> Iterable[_Job]:
    runs = min(_processors(), -(-len(keys) // KERNELS_PER_RUN))
    for bodies in (sorted(keys, key=len)[run::runs] for run in range(runs)):
        includes = [
            f'#include "{name}"'
            for name in dict.fromkeys(name for body in bodies for name in headers[body])
        ]
        functions = [function_source(f"kernel_{keys[body]}", body) for body in bodies]
        yield _Job(
            "\n".join([*includes, "using namespace gt;", *functions]),
            [keys[body] for body in bodies],
            False,
        )


def leave_processors_free() -> None:
    """From now on, compilers take only a few of them: the rest are serving requests."""
    global _is_in_background
    _is_in_background = True


def _processors() -> int:
    return cores.for_the_compiler() if _is_in_background else min(cores.available(), 8)


def _build(jobs: Sequence[_Job], stack: contextlib.ExitStack) -> Iterator[tuple[_Job, Path]]:
    """Each library as soon as it is built. They last as long as `stack`."""
    if not jobs:
        return
    command = _command()
    folder = Path(tempfile.mkdtemp(prefix="graphtap-"))
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    stems = [folder / digest(job.keys) for job in jobs]
    at_once = _processors() if _is_in_background else len(jobs)
    for first in range(0, len(jobs), at_once):
        batch = list(zip(jobs, stems))[first : first + at_once]
        processes = [_start(command, job, stem, stack) for job, stem in batch]
        deadline = time.monotonic() + TIMEOUT + sum(len(job.keys) for job, _ in batch) / 10
        with interrupts(held=False):
            for (_, stem), process in zip(batch, processes):
                if process.wait(deadline - time.monotonic()):
                    raise _diagnosis(command, stem)
        for job, stem in batch:
            yield job, stem.with_suffix(".so")


def _start(
    command: Sequence[str], job: _Job, stem: Path, running: contextlib.ExitStack
) -> subprocess.Popen[bytes]:
    stem.with_suffix(".cpp").write_text(job.source)
    contraction = sources.UNIT_FLAG if job.is_unit else sources.GENERATED_FLAG
    arguments = [*command, contraction, f"-I{KERNELS}", f"{stem}.cpp", "-o", f"{stem}.so"]
    # A compiler that is killed leaves its temporary files behind, and `_diagnosis` reads English.
    environment = os.environ | {"TMPDIR": str(stem.parent), "LC_ALL": "C"}
    with stem.with_suffix(".log").open("wb") as log:
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            process_group=0,
        )
    running.callback(_stop, process)
    return process


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _diagnosis(command: Sequence[str], stem: Path) -> Exception:
    """An error in a generated function is ours, and says nothing about other graphs."""
    log = stem.with_suffix(".log").read_text(errors="replace")
    errors = (
        [line for line in log.splitlines() if "error" in line]
        or log.splitlines()
        or ["it said nothing"]
    )
    kind = (
        RuntimeError
        if re.search(r"In function .int kernel_|required from here", log)
        else CompilerError
    )
    return kind(f"{command[0]} failed: {errors[0][:300]}")
