"""A program that eager has the stack for has it under graphtap too, and one that it has not still
raises.
"""

import sys

import pytest
import torch
from faults.children import Child

import graphtap


def down(x, depth):
    return down(x, depth - 1) if depth else torch.nn.functional.relu(x + 1)


def through_sum(x, depth):
    return sum(through_sum(x, depth - 1) for _ in range(1)) if depth else x + 1


def refused(x, depth):
    sys.getswitchinterval()
    return down(x, depth)


def deepest(function):
    """The greatest depth that `function` survives."""
    low, high = 0, sys.getrecursionlimit()
    while low + 1 < high:
        try:
            function(middle := (low + high) // 2)
            low = middle
        except RecursionError:
            high = middle
    return low


def beneath(frames, function):
    return beneath(frames - 1, function) if frames else function()


@pytest.mark.parametrize("program", [down, through_sum, refused])
def test_at_the_limit(program):
    x, fast = torch.zeros(2), graphtap.compile(program)
    depth = deepest(lambda depth: program(x, depth))
    for _ in range(4):
        assert fast(x, depth).tolist() == [1, 1]
    assert graphtap.explain(fast).hits == (0 if program is refused else 3)
    with pytest.raises(RecursionError):
        fast(x, sys.getrecursionlimit())


def test_called_from_near_the_limit():
    x, fast = torch.zeros(2), graphtap.compile(down)
    frames = deepest(lambda frames: beneath(frames, lambda: down(x, 0)))
    for _ in range(3):
        assert beneath(frames, lambda: fast(x, 0)).tolist() == [1, 1]
    assert graphtap.explain(fast).hits == 2 and "one by one" not in str(graphtap.explain(fast))


def test_through_the_compiled_function_itself():
    @graphtap.compile
    def fast(x, depth):
        return fast(x, depth - 1) if depth else x + 1

    assert (
        fast(torch.zeros(()), 600) == fast(torch.zeros(()), 600) == 1
        and graphtap.explain(fast).hits == 1
    )
    with pytest.raises(RecursionError):
        fast(torch.zeros(()), -1)


@pytest.mark.parametrize("program", [down, refused])
def test_at_a_raised_limit(program):
    def scenario():
        sys.setrecursionlimit(200_000)
        fast = graphtap.compile(program)
        results = [fast(torch.zeros(()), 100_000).item() for _ in range(4)]
        shallow = graphtap.compile(down)
        assert (
            shallow(torch.zeros(()), 3) == shallow(torch.zeros(()), 3)
            and graphtap.explain(shallow).hits == 1
        )
        return results

    assert Child(scenario).result() == [1] * 4


def test_through_the_compiled_function_at_a_raised_limit():
    @graphtap.compile
    def fast(x, depth):
        return fast(x, depth - 1) if depth else x + 1

    def scenario():
        sys.setrecursionlimit(50_000)
        with pytest.raises(RecursionError):
            fast(torch.zeros(()), -1)
        return [fast(torch.zeros(()), 45_000).item() for _ in range(3)]

    assert Child(scenario).result() == [1] * 3
