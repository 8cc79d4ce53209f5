"""Compiles an ATen graph: a plan for each stretch, and a CUDA graph around each that allows one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from graphtap.backends import native
from graphtap.backends.cuda.driver import DRIVERS, driver_for
from graphtap.backends.cuda.graphs import Graphed, Plan, Roles, pool_for
from graphtap.backends.cuda.stretches import Kind, Stretch, has_open_sizes, stretches_of
from graphtap.backends.cuda.target import CudaTarget, DeviceNumber, Kernel
from graphtap.backends.notes import notebook
from graphtap.compiler.frontend import schemas
from graphtap.compiler.ir.operations import HostCall
from graphtap.compiler.link import link
from graphtap.compiler.pipeline import compile_plan, plan_of_calls
from graphtap.graph.op_facts import facts_of
from graphtap.graph.trees import leaves

aten = torch.ops.aten

target_for = functools.cache(CudaTarget)


def compile_graph(
    module: fx.GraphModule, examples: Sequence[object], *, frozen: Collection[int] = ()
) -> Callable[..., Sequence[object]]:
    """A graph that is not on one CUDA device goes to the native backend."""
    devices = {x.device for x in _tensors(module) if x.device.type != "cpu"}
    is_ours = len(devices) == 1 and next(iter(devices)).type in DRIVERS
    if not is_ours or not schemas.is_functional(module.graph):
        return native.compile_graph(module, examples, frozen=frozen)
    driver = driver_for(devices.pop())
    _send_scalars_ahead(module.graph, driver.device)
    stretches, pool = stretches_of(module, driver.device), pool_for(driver)
    plans = [_compile(stretch, target_for(driver)) for stretch in stretches]
    given = list(module.graph.find_nodes(op="placeholder"))
    last_uses = {node: stretch for stretch in stretches for node in stretch.inputs}

    def run(*inputs: object) -> Sequence[object]:
        values = dict(zip(given, inputs))
        try:
            for stretch, plan in zip(stretches, plans):
                results = plan(*[values[node] for node in stretch.inputs])
                values.update(zip(stretch.outputs, results))
                for node in stretch.inputs:
                    if last_uses[node] is stretch:
                        del values[node]
        except torch.OutOfMemoryError:
            pool.close()  # before the replay is undone, and the program itself runs
            raise
        return results

    return run


def _tensors(module: fx.GraphModule) -> list[Tensor]:
    return leaves([node.meta.get("val") for node in module.graph.nodes], Tensor)


def _send_scalars_ahead(graph: fx.Graph, device: torch.device) -> None:
    """ATen reads a scalar on the CPU as it launches, so a graph would keep its first value."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for scalar in graph.find_nodes(op="placeholder"):
        value = scalar.meta.get("val")
        if not isinstance(value, Tensor) or value.dim() or value.device.type != "cpu":
            continue
        users = [user for user in scalar.users if _takes_scalars_alike(user, device)]
        if users:
            with graph.inserting_before(first):
                unpinned = graph.call_function(aten.clone.default, (scalar,))
                options: dict[str, Any] = {"device": device, "non_blocking": True}
                sent = graph.call_function(aten._to_copy.default, (unpinned,), options)
            unpinned.meta["val"] = value
            sent.meta["val"] = users[0].meta["val"].new_empty((), dtype=value.dtype)
            scalar.replace_all_uses_with(sent, users.__contains__)


def _takes_scalars_alike(node: fx.Node, device: torch.device) -> bool:
    """Among 16-bit floats, a scalar on the device is rounded, and one on the CPU is not."""
    result = node.meta.get("val")
    if not isinstance(result, Tensor) or not facts_of(node.target).is_pointwise:
        return False
    tensors = leaves([result, [x.meta.get("val") for x in node.all_input_nodes]], Tensor)
    is_narrow = any(x.dtype in (torch.bfloat16, torch.float16) for x in tensors)
    return result.device == device and not is_narrow


def _compile(stretch: Stretch, target: CudaTarget) -> Plan:
    module, note = stretch.module, notebook()
    for obstacle in stretch.obstacles:
        note(f"{obstacle}, so it is in no CUDA graph")
    if all(tensor.device.type == "cpu" for tensor in _tensors(module)):
        return native.compile_graph(module, ())
    plan, tasks = compile_plan(module, target)
    calls = [task for task in tasks if isinstance(task, HostCall)]
    target.prepare(call.function for call in calls if isinstance(call.function, Kernel))
    plain = functools.cache(lambda: link(plan_of_calls(module, target, resumes=True), target))

    def on_aten(*inputs: object) -> object:
        if any(isinstance(x, DeviceNumber) for x in inputs):
            raise RuntimeError("the plan gave up")
        return plain()(*inputs)

    linked: Plan = link(plan, target, fallback=on_aten)
    if stretch.kind is not Kind.UNCAPTURED:
        linked = Graphed(linked, _roles(module, calls), pool_for(target.driver), note)
    return _refusing_overflow(linked, on_aten, module)


def _roles(module: fx.GraphModule, calls: Sequence[HostCall]) -> Roles:
    inputs = list(module.graph.find_nodes(op="placeholder"))
    values = [node.meta["val"] for node in inputs]
    on_aten = (call for call in calls if not call.is_kernel)
    read_by_aten = {place.input for call in on_aten for place in call.reads}
    changed = {schemas.operand(op) for op in module.graph.nodes if schemas.is_write_back(op)}
    tensors = [i for i, value in enumerate(values) if isinstance(value, Tensor)]
    floats = [i for i in _floats_among(values) if i not in read_by_aten]
    fixed = {*floats, *(i for i in tensors if not has_open_sizes([values[i]]))}
    written = [i for i, node in enumerate(inputs) if node in changed]
    return Roles(tensors, written, floats, [i for i in range(len(inputs)) if i not in fixed])


def _floats_among(values: Sequence[object]) -> list[int]:
    return [i for i, value in enumerate(values) if isinstance(value, float | torch.SymFloat)]


def _refusing_overflow(plan: Plan, on_aten: Callable[..., Any], module: fx.GraphModule) -> Plan:
    """Eager may raise for a number that overflows a tensor's dtype, and a kernel cannot."""
    floats = _floats_among([x.meta["val"] for x in module.graph.find_nodes(op="placeholder")])
    dtypes = {tensor.dtype for tensor in _tensors(module) if tensor.is_floating_point()}
    if not floats or not dtypes:
        return plan
    limit = min(torch.finfo(dtype).max for dtype in dtypes)

    def run(*inputs: Any) -> Any:
        if any(limit < abs(inputs[i]) < math.inf for i in floats):
            return on_aten(*inputs, {})  # with no records of calls that have been made
        return plan(*inputs)

    return run
