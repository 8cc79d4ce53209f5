"""The backend's stages, in order."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from graphtap import _C
from graphtap.errors import warn_of_fallback
from graphtap.signals import reraise_interrupt

from . import ops, schemas, toolchain  # noqa: F401  (importing ops fills the table of lowerings)
from .assembly import assemble
from .bands import chained
from .codegen import Kernel, chain_kernel, library_kernel, loop_kernel
from .fusion import fuse
from .memory import release_free_heap
from .restarts import resuming
from .steps import Call, Library, Loop, Program, places
from .translate import translate, translate_plainly

# Given each new plan and its steps, it returns what is to be called in the plan's place.
watcher: ContextVar[Callable[..., Any] | None] = ContextVar("watcher", default=None)


def build_plan(module: GraphModule, frozen: Collection[int] = (), *, check_inputs: bool = False) -> Callable[..., Any]:
    """With `check_inputs`, the plan leaves a call to ATen if an input's layout is not its placeholder's."""
    if _connect() and schemas.is_functional(module.graph) and toolchain.is_available():
        try:
            return _native_plan(module, frozen, check_inputs)
        except toolchain.CompilerError as error:
            toolchain.give_up(error)
        except Exception as error:
            reraise_interrupt(error)
            message = f"The native backend failed on a graph, which runs on ATen instead: {error!r}. Please report this"
            warn_of_fallback(message)
    return _plain_plan(module)


def _native_plan(module: GraphModule, frozen: Collection[int], check_inputs: bool) -> Callable[..., Any]:
    release_free_heap()
    program = translate(module, frozen)
    steps = _generate(program)
    kernels = [step for step in steps if isinstance(step, Kernel)]
    addresses = toolchain.load({kernel.body: kernel.headers for kernel in kernels})
    plain = functools.cache(lambda: _plain_plan(module, resumes=True))
    plan = assemble(program, steps, addresses, lambda *inputs: plain()(*inputs), check_inputs)
    plan.source = "\n\n".join(toolchain.function_source(f"kernel_{n}", body) for n, body in enumerate(addresses))
    return watch(plan, steps) if (watch := watcher.get()) else plan


def _plain_plan(module: GraphModule, *, resumes: bool = False) -> _C.Plan:
    program = translate_plainly(module)
    if resumes:
        program = resuming(program)
    plan = assemble(program, [step for step in program.steps if isinstance(step, Call)], {})
    plan.source = ""
    return plan


def _generate(program: Program) -> list[Call | Kernel]:
    steps = fuse(program.steps)
    readers = Counter(places(program.outputs))
    for step in steps:
        readers.update(set(step.reads))
    kept = {step: {x for x in step.writes if x.input is not None or readers[x] > (x in step.reads)} for step in steps}
    generated: list[Call | Kernel] = []
    for *earlier, step in chained(kept, readers):
        stored: Any = kept[step].union(*(kept[other] for other in earlier))
        if earlier:
            generated.append(chain_kernel([x for x in (*earlier, step) if isinstance(x, Library)], stored))
        elif isinstance(step, Loop):
            generated.append(loop_kernel(step, stored))
        elif isinstance(step, Library):
            generated.append(library_kernel(step, stored))
        elif isinstance(step, Call):
            generated.append(step)
    return generated


def _without_autocast(plan: Callable[..., Any], *inputs: Any) -> Any:
    """The graph already holds whatever casts autocast made."""
    with torch._C._DisableAutocast():
        return plan(*inputs)


@functools.cache
def _connect() -> bool:
    """Hands the executor what it needs of torch, and says whether it can read tensors' memory."""
    sample = torch.empty(1, device="cpu")
    connected = _C.connect_executor(
        torch._C.__file__,
        torch._C.TensorBase,
        torch._C._is_any_autocast_enabled,
        _without_autocast,
        torch._C._WeakTensorRef,  # type: ignore[attr-defined]
        sample,
        sample._cdata,
    )
    if not connected:
        message = f"The native backend cannot read the tensors of torch {torch.__version__}, so graphs run on ATen"
        warn_of_fallback(message)
    return connected
