import operator
import os
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from replay.random_programs import compare, make_case

from graphtap import _C
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.steps import ANYTHING

QUICK = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def cases(draw):
    return make_case(lambda options: draw(st.sampled_from(options)))


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_programs_agree_with_eager(count):
    @settings(QUICK, max_examples=count)
    @given(cases())
    def agrees(case):
        assert compare(*case)[0], "\n".join([case[0], *case[1]])

    agrees()


@pytest.mark.parametrize(
    ("backend", "count"),
    [
        ("reference", 80),
        ("native", 15),
        pytest.param("native", 300, marks=pytest.mark.slow),
        pytest.param(
            "reference",
            int(os.environ.get("PROGRAMS", "100000")),
            marks=pytest.mark.slow,
            id="many",
        ),
    ],
)
def test_seeded_programs_agree_and_are_replayed(backend, count):
    outcomes = {
        seed: compare(*make_case(random.Random(seed).choice), backend) for seed in range(count)
    }
    assert [seed for seed, (agrees, _) in outcomes.items() if not agrees] == []
    assert sum(hits > 0 for _, hits in outcomes.values()) > 0.6 * count


# For each kind of guard, a program and a change that nothing else notices.
GUARDS = {
    "dict entry": (lambda step: step.function is _C.item, "G", "G = 2"),
    "dict keys": (lambda step: step.function is tuple, "sum(table.values())", "table['c'] = 3"),
    "membership": (lambda step: step.function is set.__contains__, "1 in flags", "flags.clear()"),
    "length": (lambda step: step.function is list.__len__, "len(items)", "items.append(0)"),
    "truth": (lambda step: step.function is bool, "1 if flags else 0", "flags.clear()"),
    "element": (lambda step: step.function is list.__getitem__, "items[0]", "items[0] = 3"),
    "cell": (lambda step: step.function is _C.cell_contents, "get()", "put(3)"),
    "slot": (lambda step: step.path == "slotted.count", "slotted.count", "slotted.count = 3"),
    "class attribute": (
        lambda step: step.function is _C.type_attribute,
        "thing.margin",
        "Base.margin = 3",
    ),
    "special methods": (
        lambda step: step.function is _C.type_attributes,
        "1 if thing else 0",
        "Thing.__len__ = lambda self: 0",
    ),
    "type": (
        lambda step: step.function is type,
        "isinstance(thing, Thing)",
        "thing.__class__ = Base",
    ),
    "instance dict": (
        lambda step: step.function is _C.instance_dict,
        "thing.scale",
        "thing.__dict__ = {'scale': 3}",
    ),
    "code": (
        lambda step: step.path.endswith("__code__"),
        "helper(x)",
        "helper.__code__ = other.__code__",
    ),
    "defaults": (
        lambda step: step.path.endswith("__defaults__"),
        "helper(x)",
        "helper.__defaults__ = (3,)",
    ),
    "context variable": (lambda step: step.path == "v.get()", "variable.get()", "variable.set(3)"),
    "argument": (lambda step: step.function is operator.getitem, "n", "n = 3"),
    "distinct objects": (lambda step: step.function is _C.distinct, "arg is thing", "arg = thing"),
    "same object": (
        lambda step: step.function is operator.is_,
        "(x + 0, weight + 0, y + 0)",
        "y = y + 1",
    ),
    "tensor metadata": (lambda step: step.path == "tensors", "x.shape", "x = x[:1]"),
    "grad mode": (
        lambda step: "grad" in step.path,
        "torch.is_grad_enabled()",
        "torch.set_grad_enabled(False)",
    ),
}


@pytest.mark.parametrize(("is_dropped", "expression", "change"), GUARDS.values(), ids=GUARDS)
def test_each_kind_of_guard_is_needed(monkeypatch, is_dropped, expression, change):
    case = f"def program(x, y, arg, n): return x, x, {expression}", ["y = weight", "", change]
    assert compare(*case) == (True, 1)
    guard = RecordingBuilder.guard

    def careless(*args, **kwargs):
        step = guard(*args, **kwargs)
        if is_dropped(step):
            step.expected = ANYTHING
        return step

    monkeypatch.setattr(RecordingBuilder, "guard", careless)
    assert compare(*case) == (False, 2)
