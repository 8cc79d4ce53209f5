"""Traces functions to ATen graphs, and compares their native plans with eager."""

import contextlib
import warnings
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from graphtap.backends.cpu import planner
from graphtap.backends.native import compile_graph
from graphtap.compiler.frontend import schemas
from graphtap.errors import GraphtapWarning


def copies(inputs):
    def copy(x):
        if not isinstance(x, torch.Tensor):
            return x
        return torch.empty(0, dtype=x.dtype).set_(
            x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()
        )

    return [copy(x) for x in inputs]


def trace(function, inputs, mode="real"):
    functional = torch.func.functionalize(lambda *xs: tuple(tree_leaves(function(*xs))))
    with torch.no_grad():
        return make_fx(functional, tracing_mode=mode, _error_on_data_dependent_ops=False)(
            *copies(inputs)
        )


def compile_strictly(module, inputs, frozen=()):
    """It is an error here that the backend leaves a whole graph to ATen, as it does silently once a
    compiler failed.
    """
    with (
        warnings.catch_warnings(action="error", category=GraphtapWarning),
        restarts() as left_to_aten,
    ):
        plan = compile_graph(module, inputs, frozen=frozen)
    assert bool(left_to_aten) != schemas.is_functional(module.graph)
    return plan


def plan_for(function, *inputs, frozen=(), mode="real"):
    return compile_strictly(trace(function, inputs, mode), inputs, frozen)


@contextlib.contextmanager
def restarts():
    """A list of the plans that are first run on ATen within the block, as when a plan gives up."""
    plans, link_plain = [], planner._link_plain

    def noting(plan):
        plans.append(plan)
        return link_plain(plan)

    with mock.patch.object(planner, "_link_plain", noting):
        yield plans


@contextlib.contextmanager
def plans_built():
    """A list of the native plans that are built within the block."""
    plans = []
    token = planner.watcher.set(lambda plan, steps: plans.append(plan) or plan)
    try:
        yield plans
    finally:
        planner.watcher.reset(token)


def run_on_kernels(plan, *inputs):
    with restarts() as restarted:
        results = plan(*inputs)
    assert not restarted
    return results


def steps(plan):
    return str(plan).splitlines()[:-1]


def aten_calls(plan):
    return [
        step.split(" = call ")[1].partition("(")[0] for step in steps(plan) if " = call " in step
    ]


def assert_same(found, expected, **tolerances):
    """Values, and the strides that matter."""
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
    if isinstance(expected, torch.Tensor) and expected.numel():
        strides = [[s for s, n in zip(x.stride(), x.shape) if n != 1] for x in (found, expected)]
        assert strides[0] == strides[1]


def check(plan, function, *inputs, gives_up=False, **tolerances):
    """The plan gives eager's results, and leaves the inputs as eager does."""
    ours, theirs = copies(inputs), copies(inputs)
    torch.manual_seed(1)
    with restarts() as restarted:
        found = plan(*ours)
    assert bool(restarted) == gives_up
    torch.manual_seed(1)
    with torch.no_grad():
        expected = tree_leaves(function(*theirs))
    for a, b in zip([*found, *ours], [*expected, *theirs], strict=True):
        assert_same(a, b, **tolerances)
