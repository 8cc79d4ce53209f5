import pytest
import torch
from scenarios import X, as_in_eager, calls
from torch import fx

import graphtap
from graphtap.errors import GraphtapError, GraphtapWarning

aten = torch.ops.aten
runs = []


@torch.library.custom_op("passes_test::sin", mutates_args=())
def transposed_sin(x: torch.Tensor) -> torch.Tensor:
    runs.append(x.shape)
    return x.T.contiguous().sin().T


@transposed_sin.register_fake
def _(x):
    return x.new_empty(x.shape[::-1]).T


def swap_sin(module):
    for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = torch.ops.passes_test.sin.default


def program(x):
    return (x.sin() + 1).sum(0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_custom_op_with_a_layout_of_its_own_takes_an_ops_place(dynamic, requires_grad):
    def scenario(wrap):
        x = X.clone().requires_grad_(requires_grad)
        results = calls(wrap(program), 3, x)
        return results, [torch.autograd.grad(y.sum(), x) for y in results if requires_grad]

    runs.clear()
    as_in_eager(scenario, hits=2, passes=[swap_sin], dynamic=dynamic)
    assert runs == [X.shape] * 2


def test_passes_run_in_turn_before_a_users_backend_and_may_return_a_new_module():
    seen = []

    def backend(module, _):
        seen.extend((node.target, node.meta["val"].shape) for node in list(module.graph.nodes)[1:2])
        return module

    passes = [lambda module: fx.Transformer(module).transform(), swap_sin]
    as_in_eager(lambda wrap: calls(wrap(program)), hits=3, passes=passes, backend=backend)
    assert seen == [(torch.ops.passes_test.sin.default, X.shape)]


def test_a_pass_may_return_a_new_graph():
    def rebuild(module):
        other = fx.Transformer(module).transform()
        swap_sin(other)
        return other.graph

    runs.clear()
    as_in_eager(lambda wrap: calls(wrap(program), 3, X), hits=2, passes=[rebuild])
    assert runs == [X.shape] * 2


def test_a_plan_is_not_shared_with_the_same_program_without_the_pass():
    plain, fast = graphtap.compile(program), graphtap.compile(program, passes=[swap_sin])
    runs.clear()
    calls(plain), calls(fast, 2), calls(plain)
    assert len(runs) == 1


def test_a_pass_that_breaks_the_graph_is_named_and_eager_runs():
    def drop_sum(module):
        (node,) = module.graph.output_node().args[0]
        node.replace_all_uses_with(node.args[0])

    with pytest.warns(GraphtapWarning, match="the pass drop_sum failed.*shapes"):
        as_in_eager(lambda wrap: calls(wrap(program)), hits=3, passes=[drop_sum])


def test_mistakes():
    with pytest.raises(TypeError, match=r"passes=\[function\]"):
        graphtap.compile(program, passes=swap_sin)
    with pytest.raises(GraphtapError, match="level='module'"):
        graphtap.compile(program, passes=[swap_sin], level="module")
