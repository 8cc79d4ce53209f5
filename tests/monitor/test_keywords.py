"""Calls that differ only in the order of their keywords share a trace, unless it shows."""

import functools
import itertools
import types

import pytest
import torch
from scenarios import X, as_in_eager

ORDERS = [dict(pairs) for pairs in itertools.permutations({"a": X, "b": X + 1, "c": 2}.items())]


def named(a, b, c):
    return (a - b) * c


def passes_on(**kwargs):
    return named(**kwargs)


def takes_some(a, **kwargs):
    return functools.partial(named, c=kwargs.pop("c"))(a, **kwargs) + len(kwargs) + ("b" in kwargs)


class Net(torch.nn.Module):
    def forward(self, a, **kwargs):
        return passes_on(a=a, **kwargs)


@pytest.mark.parametrize("program", [named, passes_on, takes_some, Net()])
def test_the_order_does_not_matter(program):
    def scenario(wrap):
        call = wrap(program)
        return [call(**kwargs) for kwargs in ORDERS]

    as_in_eager(scenario, hits=len(ORDERS) - 1, backend="reference")


def names(**kwargs):
    return list(kwargs)


@pytest.mark.parametrize(
    "order_in",
    [
        list,
        lambda kwargs: [name for name, _ in kwargs.items()],
        lambda kwargs: names(**kwargs),
        lambda kwargs: kwargs,
        lambda kwargs: lambda: kwargs,
        lambda kwargs: dict(**kwargs),
        lambda kwargs: {**kwargs},
        lambda kwargs: {} | kwargs,
        lambda kwargs: kwargs.copy(),
        lambda kwargs: kwargs.popitem()[0],
        lambda kwargs: functools.partial(named, **kwargs).keywords,
        lambda kwargs: vars(types.SimpleNamespace(**kwargs)),
        lambda kwargs: f"{kwargs}",
    ],
)
def test_an_order_that_shows_is_guarded(order_in):
    def shown(result):
        result = result() if callable(result) else result
        return list(result) if isinstance(result, dict) else result

    def scenario(wrap):
        call = wrap(lambda **kwargs: order_in(kwargs))
        return [shown(call(**kwargs)) for kwargs in ORDERS[:3] * 2]

    as_in_eager(scenario, hits=3, backend="reference")


def test_branches_recorded_in_different_orders_fit_together():
    def program(x, scale, shift):
        y = x * scale + shift
        return y * scale if y.sum() > 0 else y - shift

    def scenario(wrap):
        call = wrap(program)
        return [
            call(x=X, scale=2.0 + n, shift=1.0) if n % 2 else call(shift=-99.0, scale=1.0, x=X)
            for n in range(6)
        ]

    as_in_eager(scenario, hits=4, dynamic=True, backend="reference")
