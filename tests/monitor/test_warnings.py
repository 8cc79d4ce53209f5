"""Warnings from inside torch and numpy: the same ones, as often, in the same order and at the same
place.
"""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scenarios import X, as_in_eager, calls, outcome
from torch import nn

import graphtap
from graphtap.backends.cpu import planner

ZERO = np.zeros(1)
PROGRAMS = {
    "python": lambda x: F.mse_loss(x, x[0]),
    "module": lambda x, layer=nn.Softmax(): layer(x) + 1,  # noqa: B008
    "op": lambda x: x[:1].var(0),
    "binding": lambda x: torch.tensor(x) * 2,
    "numpy": lambda x: x + float(np.isinf(1 / ZERO)[0]),
    "between others": lambda x: (
        warnings.warn("a", stacklevel=1),
        F.l1_loss(x, x[0]),
        warnings.warn("b", stacklevel=1),
    ),
}


def heard(action, run):
    with warnings.catch_warnings(record=True) as log:
        warnings.simplefilter(action)
        result = run()
    return result, [
        (str(entry.message), entry.category, entry.filename, entry.lineno) for entry in log
    ]


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("first", ["ignore", "default", "always"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_under_each_filter(name, first, backend):
    def scenario(wrap):
        fast = wrap(PROGRAMS[name])
        results = [
            heard(action, lambda: calls(fast)) for action in (first, "always", "error", "ignore")
        ]
        assert len(results[1][1]) >= 4
        return results

    as_in_eager(scenario, hits=10, backend=backend)


def divide_in_place(x):
    array = x.numpy() + 1
    array /= x.numpy()
    return array


@pytest.mark.parametrize("program", [lambda x: np.log(x.numpy()), divide_in_place])
def test_from_an_array_whose_contents_vary(program):
    def scenario(wrap):
        fast = wrap(program)
        return heard("always", lambda: [fast(x) for x in (X, X, X, X + 1, X + 1)])

    as_in_eager(scenario, hits=3)


def test_one_that_eager_has_shown_already():
    def scenario(wrap):
        fast = wrap(PROGRAMS["numpy"])
        return heard("default", lambda: (PROGRAMS["numpy"](X), calls(fast))), heard(
            "always", lambda: calls(fast)
        )

    as_in_eager(scenario, hits=6)


@pytest.mark.parametrize(
    "program", [lambda x: F.mse_loss(x, x[:1]), lambda x: x.var(0)], ids=["python", "op"]
)
@pytest.mark.parametrize("sizes", [(1, 1, 1, 2, 3, 4, 1, 5), (2, 3, 4, 5, 1, 1, 1, 6)], ids=str)
def test_only_at_the_sizes_that_deserve_it(program, sizes):
    def scenario(wrap):
        fast = wrap(program)
        return [
            [text for text, *_ in heard("always", lambda n=n: fast(torch.ones(n, 4)))[1]]
            for n in sizes
        ]

    as_in_eager(scenario, hits=3)


def test_inside_a_step_with_backward():
    def scenario(wrap):
        weight = nn.Parameter(torch.ones(4))
        step = wrap(lambda x: F.mse_loss(x * weight, x[0]).backward())
        return heard("always", lambda: calls(step, 6)), weight.grad

    as_in_eager(scenario, hits=3)


def test_what_showing_one_changes_is_read():
    def scenario(wrap):
        shown = []
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = lambda *_: shown.append(1)
            return calls(wrap(lambda x: F.mse_loss(x, x[0]) * len(shown)), 5)

    as_in_eager(scenario, says="which showing a warning may change")


def test_not_twice_when_a_replay_is_undone():
    def scenario(wrap):
        fast = wrap(lambda x: x + 1 if F.mse_loss(x, x[0]) > 0.5 else x - 1)
        return heard("always", lambda: [fast(x) for x in (X, X, X, X * 0, X * 0, X)])

    as_in_eager(scenario, hits=3)


@pytest.mark.parametrize("mode", ["ignore", "raise"])
def test_numpys_error_state_inside(mode):
    def program(x):
        with np.errstate(divide=mode):
            return torch.from_numpy(np.log(x.numpy()))

    def scenario(wrap):
        fast = wrap(program)
        return heard("always", lambda: [outcome(fast, x) for x in (X + 1, X + 1, X + 1, X)])

    as_in_eager(scenario, hits=2)


@pytest.mark.parametrize("is_inside", [True, False])
def test_numpys_print_options(is_inside):
    thirds = np.ones(2) / 3

    def inside(x):
        with np.printoptions(precision=2):
            return str(x.numpy() / 3)

    def scenario(wrap):
        fast = wrap(inside if is_inside else lambda x: (x + 1, str(thirds)))
        before = calls(fast)
        with np.printoptions(precision=1):
            return before, calls(fast)

    as_in_eager(scenario, hits=6)


def test_a_failure_of_ours_is_not_raised_when_warnings_are_errors(monkeypatch):
    monkeypatch.setattr(planner, "compile_plan", None)
    fast = graphtap.compile(lambda x: x + 1)
    results, log = heard("error", lambda: calls(fast))
    assert (
        all(torch.equal(result, X + 1) for result in results) and graphtap.explain(fast).hits == 3
    )
    assert [category for _, category, *_ in log] == [graphtap.GraphtapWarning]


def quietly(x):
    warnings.warn("before", stacklevel=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using a target|divide by zero")
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.warn("hidden", FutureWarning, stacklevel=1)
        warnings.warn("shown", FutureWarning, stacklevel=1)
        loss = F.mse_loss(x, x[0]) + float(np.isinf(1 / x.numpy()).sum())
    return loss + F.l1_loss(x, x[0])


@pytest.mark.parametrize("action", ["default", "always", "once"])
def test_catch_warnings(action):
    def scenario(wrap):
        fast, filters = wrap(quietly), []

        def run():
            results = [fast(x) for x in (X + 1, X + 1, X + 1, X, X + 1, X)]  # X has a zero
            filters.append(len(warnings.filters))
            return results

        warnings.onceregistry.clear()
        return heard(action, run), filters

    as_in_eager(scenario, hits=4, backend="reference")


def test_catch_warnings_at_sizes_that_warn():
    def program(x):
        with warnings.catch_warnings(action="ignore"):
            return x.var(0)

    def scenario(wrap):
        fast = wrap(program)
        return heard("always", lambda: [fast(X[:rows]) for rows in (3, 2, 3, 1, 1)])

    as_in_eager(scenario, hits=2, backend="reference")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"record": True}, "records warnings"),
        ({"action": "error"}, "turns warnings into errors"),
        ({"action": "ignore", "append": True}, "appends"),
    ],
)
def test_catch_warnings_that_runs_as_python(options, reason):
    def program(x):
        with warnings.catch_warnings(**options) as log:
            return outcome(F.mse_loss, x, x[0]), len(log or ())

    as_in_eager(lambda wrap: heard("ignore", lambda: calls(wrap(program))), says=reason)
