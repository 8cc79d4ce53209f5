import copy

import pytest
import specimens
import torch
from specimens import PROGRAMS, Pair, Report, Reverse, assert_same, build, example, outcome
from torch import fx, nn

import graphtap
from graphtap.errors import CheckFailedError

LEVELS = ["call", "module", "aten"]


def targets(module, op):
    return [node.target for node in module.graph.nodes if node.op == op]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_does_what_the_program_does(name, level):
    program = build(name)
    graph = graphtap.capture(program, example())
    twin, module = copy.deepcopy(program), graph.to_fx(level=level)
    module.graph.lint()
    assert_same(outcome(module, 1), outcome(twin, 1))
    if isinstance(program, nn.Module):
        assert_same(program.state_dict(), twin.state_dict())


def test_it_reads_as_the_calls_that_were_written():
    module = graphtap.capture(lambda x: torch.relu(x.view(-1) + 1), example()).to_fx()
    assert [(node.op, node.target) for node in module.graph.nodes] == [
        ("placeholder", "x"),
        ("call_method", "view"),
        ("call_method", "add"),
        ("call_function", torch.relu),
        ("output", "output"),
    ]


@pytest.mark.parametrize("level", LEVELS)
def test_parameters_are_shared_and_train(level):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), example()
    module = graphtap.capture(model, x).to_fx(level)
    assert {name: id(p) for name, p in module.named_parameters()} == {
        n: id(p) for n, p in model.named_parameters()
    }
    assert_same(
        *(torch.autograd.grad(run(x).sum(), list(model.parameters())) for run in (module, model))
    )


def test_the_aten_level_has_only_aten_ops():
    module = graphtap.capture(build("tied"), example()).to_fx("aten")
    assert {node.op for node in module.graph.nodes} == {
        "placeholder",
        "get_attr",
        "call_function",
        "output",
    }
    calls = targets(module, "call_function")
    assert torch.ops.aten.addmm.default in calls
    assert all(
        isinstance(target, torch._ops.OpOverload) or target.__name__ == "getitem"
        for target in calls
    )


def test_the_module_level_calls_the_very_modules():
    model = build("recurrent")
    module = graphtap.capture(model, example()).to_fx("module")
    called = [module.get_submodule(path) for path in targets(module, "call_module")]
    assert called == [model.lstm, model.norm, model.relu, model.norm, model.relu]


def test_the_module_level_leaves_the_model_alone():
    model = build("tied")
    before = [(name, set(vars(part)), set(part._buffers)) for name, part in model.named_modules()]
    graphtap.capture(model, example()).to_fx("module")
    assert before == [
        (name, set(vars(part)), set(part._buffers)) for name, part in model.named_modules()
    ]


def test_a_module_that_leaks_a_value_stays_as_its_calls():
    class Leaky(nn.Module):
        def forward(self, x):
            self.seen = x.sin()
            return x.cos()

    leaky = Leaky()
    module = graphtap.capture(lambda x: leaky(x) + leaky.seen, example()).to_fx("module")
    assert_same(module(example(1)), example(1).cos() + example(1).sin())


@pytest.mark.parametrize("level", LEVELS)
def test_a_function_keeps_its_backward(level):
    x = example().requires_grad_()
    module = graphtap.capture(lambda x: Reverse.apply(x, 3.0) * 2, x).to_fx(level)
    assert_same(torch.autograd.grad(module(x).sum(), x)[0], torch.full((3, 4), -6.0))


@pytest.mark.parametrize("level", LEVELS)
def test_a_dynamic_graph_runs_at_other_sizes(level):
    module, x = (
        graphtap.capture(specimens.sized, torch.randn(6, 4), dynamic=True).to_fx(level),
        torch.randn(10, 4),
    )
    torch.testing.assert_close(module(x), specimens.sized(x))


def test_results_have_their_classes():
    x = example()
    report = graphtap.capture(specimens.structures, example()).to_fx()(x)
    assert (type(report), report.note) == (Report, Report.note)
    assert (type(report.extra[1]), type(report.extra[2, 3][0])) == (torch.return_types.max, Pair)
    assert report.extra["same"] is x


@pytest.mark.parametrize("level", LEVELS)
def test_checks_are_kept_even_by_dead_code_elimination(level):
    module = graphtap.capture(specimens.branch, example()).to_fx(level)
    module.graph.eliminate_dead_code()
    module.recompile()
    with pytest.raises(CheckFailedError, match="was True when recorded"):
        module(torch.zeros(3, 4))


def test_modes_are_switched_and_put_back_even_on_an_error():
    x = example().requires_grad_()
    frozen, half, full = graphtap.capture(specimens.modes, x).to_fx()(x)
    assert (frozen.requires_grad, half.dtype, full.dtype, full.requires_grad) == (
        False,
        torch.bfloat16,
        x.dtype,
        True,
    )

    module = graphtap.capture(torch.no_grad()(specimens.branch), x).to_fx()
    with pytest.raises(CheckFailedError) as held:
        copy.deepcopy(module)(torch.zeros(3, 4))
    assert held.traceback and torch.is_grad_enabled()


def test_a_call_with_another_number_of_results_is_noticed():
    module = graphtap.capture(lambda x: sum(x[x > 0].unbind()), torch.tensor([1.0, -1, 1])).to_fx()
    with pytest.raises(CheckFailedError):
        module(torch.ones(3))


def test_an_escape_is_warned_of():
    graph = graphtap.capture(lambda x: torch.from_numpy(x.numpy() + 1), example())
    with pytest.warns(graphtap.GraphtapWarning, match=r"test_fx\.py:\d+"):
        graph.to_fx()


def test_names_never_become_code():
    hostile = 'x") or print("ran'
    model = nn.ModuleDict({hostile: nn.Linear(4, 4)})
    graph = graphtap.capture(
        lambda **inputs: model[hostile](inputs[hostile]), (), {hostile: example()}
    )
    for level in LEVELS:
        module = graph.to_fx(level)
        assert "print(" not in module.code
        assert_same(module(example(1)), model[hostile](example(1)))


def test_fx_tools_work_on_it():
    model = build("tied")
    module = graphtap.capture(model, example()).to_fx()
    assert_same(fx.Interpreter(module).run(example(1)), model(example(1)))
    assert_same(fx.symbolic_trace(module)(example(1)), model(example(1)))


def test_an_unknown_level_lists_the_levels():
    with pytest.raises(graphtap.GraphtapError, match="'call', 'module', 'aten'"):
        graphtap.capture(torch.sin, example()).to_fx("layer")
