import pytest
import torch
from specimens import PROGRAMS, Reverse, assert_same, build, example, outcome
from torch import nn
from torch.nn import functional as F

import graphtap
from graphtap.errors import CheckFailedError, UnknownNameError
from graphtap.graph import Value
from graphtap.graph.verifier import verify

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, extra=False):
        super().__init__()
        self.dense, self.extra = nn.Linear(4, 4), extra

    def forward(self, x):
        x = x + 1 if self.extra else x
        return (self.dense(x) + x).relu() + 1


def stack(*extras):
    return graphtap.capture(nn.Sequential(*map(Block, extras)), example())


def names(nodes):
    return [node.name for node in nodes]


def test_names_come_from_modules_and_functions():
    block = ["dense.weight", "dense.bias", "dense", "add", "relu", "add_1"]
    assert names(stack(False, False).nodes) == [
        "input",
        *(f"{i}.{n}" for i in "01" for n in block),
        "output",
    ]


def test_an_op_added_in_one_module_renames_nothing_in_another():
    before, after = (names(stack(extra, False).find(module="1*")) for extra in (False, True))
    assert before == after != []


def test_find():
    graph = stack(False, False)
    linears = ["0.dense", "1.dense"]
    for target in (F.linear, "linear", "torch.nn.functional.linear"):
        assert names(graph.find(target=target)) == linears
    assert names(graph.find(kind="op", module="*.dense")) == linears
    assert names(graph.find(kind="op", module="1")) == ["1.add", "1.relu", "1.add_1"]
    assert (len(graph.find(kind="parameter")), graph.find(phase="backward")) == (4, [])


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(UnknownNameError, match=r"Did you mean '0\.dense'"):
        stack(False)["0.dens"]


def test_arguments_by_name():
    graph = graphtap.capture(
        lambda x: F.softmax(x.long().view(2, 6).float(), 1).sum(0, keepdim=True), example()
    )
    assert list(graph["long"].arguments) == ["self"]
    assert graph["softmax"].arguments["dim"] == 1
    assert graph["sum"].arguments == {"self": graph["softmax"].result, "dim": 0, "keepdim": True}


def test_the_text():
    graph = graphtap.capture(lambda x: x[:, 1:].mul_(2), example())
    line = graph["getitem"].source.line
    assert str(graph).splitlines() == [
        "graph <lambda>:",
        "  %x: float32[3, 4] = input",
        f"  %getitem: float32[3, 3] = Tensor.__getitem__(%x, (:, 1:))  # test_graph.py:{line}",
        (
            "  %mul_: float32[3, 3] = Tensor.mul_(%getitem, 2)  # "
            f"writes %getitem, test_graph.py:{line}"
        ),
        "  return %mul_",
    ]


def test_a_name_cannot_drive_the_terminal():
    model = nn.Sequential()
    model.add_module("\x1b[2J\n", nn.ReLU())
    assert r"%\x1b[2J\n:" in str(graphtap.capture(model, example()))


def test_views_writes_and_reads_after_them():
    def program(x):
        y = x * 2
        row = y[0]
        y[:, 1:3] = 0
        return row.sin(), x.cos()

    graph = graphtap.capture(program, example())
    y, write = graph["mul"].result, graph["setitem"]
    assert (graph["getitem"].result.base, write.writes) == (y, (y,))
    assert (graph["sin"].after, graph["cos"].after) == ((write,), ())


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_evaluator_does_what_the_program_does(name):
    program = build(name)
    graph = graphtap.capture(program, example())
    verify(graph)
    assert_same(outcome(graph, 1), outcome(program, 1))


def test_the_evaluator_stops_at_a_failed_check_and_names_its_line():
    graph = graphtap.capture(build("branch"), example())
    with pytest.raises(
        CheckFailedError, match=r"specimens\.py:\d+: .*was True when recorded, and is now False"
    ):
        graph(torch.zeros(3, 4))
    with pytest.raises(graphtap.GraphtapError, match=r"takes 1 inputs \(x\), but got 2"):
        graph(example(), example())


def test_the_evaluator_repeats_a_backward_pass():
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.layer_norm(Reverse.apply(x, 2.0), (4,)).pow(3).sum(), x)[0]

    assert_same(graphtap.capture(gradient, example())(example(1)).detach(), gradient(example(1)))


def swap(graph):
    graph.nodes[1:3] = graph.nodes[2:0:-1]


DAMAGE = {
    "name is taken": lambda graph: setattr(graph["cos"], "name", "sin"),
    "before it is made": swap,
    "not the last": lambda graph: graph.nodes.insert(3, graph.nodes.pop()),
    "no target or arguments": lambda graph: setattr(graph["x"], "target", torch.sin),
    "has no target": lambda graph: setattr(graph["sin"], "target", None),
    "does not come before": lambda graph: setattr(graph["sin"], "after", (graph["cos"],)),
    "belongs to another": lambda graph: setattr(graph["sin"].result, "node", graph["cos"]),
    "not the values in its result": lambda graph: setattr(graph["sin"], "result", None),
    "exists already": lambda graph: setattr(graph["cos"], "inner", graph["sin"].inner),
    "does not exist yet": lambda graph: setattr(graph["sin"].result, "base", Value(graph["cos"])),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_the_verifier_rejects(fault):
    graph = graphtap.capture(lambda x: x.sin().cos().exp(), example())
    verify(graph)
    DAMAGE[fault](graph)
    with pytest.raises(graphtap.GraphtapError, match=fault):
        verify(graph)
