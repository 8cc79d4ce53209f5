"""Checks, branches, undo and commit points."""

import pytest
import torch
from torch.testing import assert_close

import graphtap


def counting(log):
    """A backend that notes the ops of each graph that it runs."""

    def backend(module, examples):
        names = [
            node.target.__name__.partition(".")[0]
            for node in module.graph.nodes
            if node.op == "call_function"
        ]
        return lambda *inputs: (log.extend(names), module(*inputs))[1]

    return backend


def forked(x):
    y = x.sin()
    if y.sum() > 0:
        return y.exp()
    z = y.cos()
    return z.tanh() + y if z.sum() > 1.5 else z.neg() + x


def test_another_outcome_goes_on_in_its_branch():
    log, inputs = [], [torch.full((2,), fill) for fill in (1.0, -0.1, -1.5)]
    fast = graphtap.compile(forked, backend=counting(log))
    for x in inputs * 2:
        fast(x)
    before = graphtap.explain(fast).hits
    for x in inputs:
        log.clear()
        assert_close(fast(x), forked(x))
        assert log.count("sin") == 1 and log.count("cos") <= 1
    assert graphtap.explain(fast).hits == before + 3 and graphtap.explain(fast).traces == 3


def test_sizes_that_depend_on_data_need_one_trace():
    def program(x):
        kept = x[x > 0]
        return kept.view(kept.shape[0], 1) * len(x.nonzero()), x.round().unique().sum()

    fast = graphtap.compile(program)
    for x in torch.randn(8, 20):
        assert_close(fast(x), program(x))
    assert (graphtap.explain(fast).hits, graphtap.explain(fast).traces) == (7, 1)


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_a_failing_op_undoes_writes_versions_and_draws(backend):
    def history(wrap):
        total, table, log = torch.zeros(2), torch.arange(4.0), []

        def program(index):
            log.append("before")
            total.add_(torch.rand(2))
            return table[index] * total.sum().item()

        run = wrap(program)
        torch.manual_seed(0)
        seen = [run(torch.tensor([i])) for i in (0, 1, 2)]
        version = total._version
        with pytest.raises(IndexError, match="index 9 is out of bounds"):
            run(torch.tensor([9]))
        return [seen, total, total._version - version, len(log), torch.rand(1)], run

    (expected, _), (actual, fast) = (
        history(lambda program: program),
        history(graphtap.compile(backend=backend)),
    )
    assert_close(actual, expected)
    assert graphtap.explain(fast).hits == 2


def test_after_a_commit_point_nothing_runs_twice():
    log, table = [], torch.arange(4.0)

    def program(hidden, index):
        log.append("first")
        hidden.mul_(2)  # it joins the caller's history, which cannot be undone
        log.append("second")
        picked = table[index]
        log.append("third")
        return hidden + picked

    fast = graphtap.compile(program)
    for _ in range(3):
        fast(torch.ones(1, requires_grad=True) + 0, torch.tensor([1]))
    assert graphtap.explain(fast).hits == 2
    log.clear()
    hidden = torch.ones(1, requires_grad=True) + 0
    with pytest.raises(IndexError):
        fast(hidden, torch.tensor([9]))
    assert log == ["first", "second"] and hidden.item() == 2


def test_a_branch_after_a_commit_point_is_not_replayed():
    fast = graphtap.compile(
        lambda hidden: hidden if hidden.mul_(2).sum() > 0 else -hidden, fullgraph=True
    )
    with pytest.raises(
        graphtap.NotReplayableError, match="known only after mul_, which cannot be undone"
    ):
        fast(torch.ones(1, requires_grad=True) + 0)
