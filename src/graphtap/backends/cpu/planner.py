"""Compiles and links a graph for the CPU, or leaves it to ATen if that cannot be done."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import TypeAlias

from torch.fx import GraphModule

from graphtap import _C
from graphtap.backends.cpu import toolchain
from graphtap.backends.cpu.target import CPU
from graphtap.compiler.assembly import Task
from graphtap.compiler.frontend.schemas import is_functional
from graphtap.compiler.link import connect_executor, link
from graphtap.compiler.pipeline import compile_plan, plan_of_calls
from graphtap.compiler.plan import Plan
from graphtap.errors import warn_of_fallback
from graphtap.runtime.memory import release_free_heap
from graphtap.signals import reraise_interrupt

Runnable: TypeAlias = Callable[..., tuple[object, ...]]
Watcher: TypeAlias = Callable[[_C.LinkedPlan, Sequence[Task]], Runnable]

# Given each new plan and its tasks, it returns what is to be called in the plan's place.
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
# A plan from the cache has lost its tasks, so while this is set each is compiled afresh.
needs_tasks = ContextVar("needs_tasks", default=False)


def build_plan(
    module: GraphModule, frozen: Collection[int] = (), *, check_inputs: bool = False
) -> Runnable:
    """With `check_inputs`, a call is left to ATen if an input's layout is not its placeholder's."""
    if connect_executor() and is_functional(module.graph) and toolchain.is_available():
        try:
            return _native_plan(module, frozen, check_inputs)
        except toolchain.CompilerError as error:
            toolchain.give_up(error)
        except Exception as error:
            reraise_interrupt(error)
            cause = "The native backend failed on a graph, which runs on ATen instead"
            message = f"{cause}: {error!r}. Please report this"
            warn_of_fallback(message)
    return _link_plain(plan_of_calls(module, CPU))


def can_share_plans() -> bool:
    return connect_executor() and not needs_tasks.get()


def plan_and_fallback(module: GraphModule, frozen: Collection[int]) -> tuple[Plan, Plan | None]:
    """As data, for `link_plan`."""
    if not is_functional(module.graph):
        return plan_of_calls(module, CPU), None
    release_free_heap()
    plan, _ = compile_plan(module, CPU, frozen)
    return plan, plan_of_calls(module, CPU, resumes=True)


def link_plan(plan: Plan, fallback: Callable[[], Plan], tasks: Sequence[Task] = ()) -> Runnable:
    """`fallback` is asked for its plan when this one first gives up."""
    plain = functools.cache(lambda: _link_plain(fallback()))
    linked = link(plan, CPU, fallback=lambda *inputs: plain()(*inputs))
    bodies = enumerate(source.text for source in plan.kernels.values())
    linked.source = "\n\n".join(
        toolchain.function_source(f"kernel_{n}", body) for n, body in bodies
    )
    return watch(linked, tasks) if (watch := watcher.get()) else linked


def _native_plan(module: GraphModule, frozen: Collection[int], check_inputs: bool) -> Runnable:
    release_free_heap()
    plan, tasks = compile_plan(module, CPU, frozen, check_inputs=check_inputs)
    return link_plan(plan, lambda: plan_of_calls(module, CPU, resumes=True), tasks)


def _link_plain(plan: Plan) -> _C.LinkedPlan:
    linked = link(plan, CPU)
    linked.source = ""
    return linked
