"""Programs that use `heapq`, on lists of their own and on lists that last between calls."""

import dataclasses
import heapq

import pytest
import torch
from scenarios import X, as_in_eager, outcome

CHANGES = {
    "heappush": lambda heap: heapq.heappush(heap, 2),
    "heappop": lambda heap: heapq.heappop(heap),
    "heapify": lambda heap: heapq.heapify(heap),
    "heapreplace": lambda heap: heapq.heapreplace(heap, 4),
    "heappushpop": lambda heap: heapq.heappushpop(heap, 4),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_heap_that_changes_between_calls(change):
    def scenario(wrap):
        heap, seen = [], []
        fast = wrap(lambda x: x + (change(heap) or 0))
        for start in [[5, 3, 1]] * 3 + [[1, 3, 7], [1.0, 3, 7], [], None, None, [5, 3, 1]]:
            if start is not None:
                heap[:] = start
            seen += [outcome(fast, X), list(heap)]
        return seen

    as_in_eager(scenario, hits=2)


def test_a_heap_that_the_call_makes():
    def scenario(wrap):
        costs, seen = [3, 1, 2], []

        def program(x):
            heap = []
            for row, cost in enumerate(costs):
                heapq.heappush(heap, (cost, row, x[row]))
            return heapq.heappop(heap)[2] - heapq.heappop(heap)[2]

        fast = wrap(program)
        for costs[0] in (3, 3, 3, 0, 0, 1.5, 7, 3):
            seen.append(fast(torch.randn(3, 4)))
        return seen

    as_in_eager(scenario, hits=3)


@dataclasses.dataclass(order=True)
class Job:
    cost: int


@pytest.mark.parametrize("kind", ["list", "object", "tensor"])
def test_an_item_that_changes_in_place(kind):
    def scenario(wrap):
        make = {"list": lambda n: [n], "object": Job, "tensor": lambda n: torch.tensor([n])}[kind]
        first, second, heap, seen = make(1), make(2), [], []
        fast = wrap(lambda x: (heapq.heapify(heap), x + 1)[1])
        for cost in (1, 1, 1, 3, 3, 1, 0, 5):
            if kind == "object":
                first.cost = cost
            else:
                first[0] = cost
            heap[:] = first, second
            seen += [fast(X), heap[0] is first]
        return seen

    as_in_eager(scenario, hits=2)


def test_a_push_whose_comparison_fails_still_adds_the_item():
    def scenario(wrap):
        heap, seen = [], []

        def program(x):
            try:
                heapq.heappush(heap, "late")
            except TypeError:
                return x + 1
            return x - 1

        fast = wrap(program)
        for start in ([1], [1], [1], ["early"], ["early"], [1]):
            heap[:] = start
            seen += [fast(X), list(heap)]
        return seen

    as_in_eager(scenario, says="catches an error from changing")


def test_a_comparison_that_calls_torch_before_it_fails():
    class Fussy:
        def __lt__(self, other):
            torch.ones(1)
            raise ValueError

    def scenario(wrap):
        heap, first, second, seen = [], Fussy(), Fussy(), []

        def program(x):
            try:
                heapq.heappush(heap, second)
            except ValueError:
                return x + 1

        fast = wrap(program)
        for _ in range(4):
            heap[:] = [first]
            seen += [fast(X), len(heap)]
        return seen

    as_in_eager(scenario, says="catches an error from changing")


def test_popping_until_the_heap_is_empty():
    def scenario(wrap):
        heap, seen = [], []

        def program(x):
            try:
                while True:
                    x = x * 2 + heapq.heappop(heap)
            except IndexError:
                return x

        fast = wrap(program)
        for start in ([1, 2], [1, 2], [1, 2], [], [], [3], [1, 2]):
            heap[:] = start
            seen += [fast(X), list(heap)]
        return seen

    as_in_eager(scenario, hits=3)
