"""What a program can observe of Python besides values: addresses, lifetimes, builtins, and what its
output changes.
"""

import builtins
import contextlib
import copy
import io
import logging
import sys
import types
import weakref
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from rich.console import Console
from rich.file_proxy import FileProxy
from rich.logging import RichHandler
from scenarios import X, as_in_eager, calls, outcome


class Box:
    pass


FIRST, SECOND = torch.ones(2), torch.ones(2)
KNOWN = id(FIRST)


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: id(x) == KNOWN,
        lambda x: id(x) - KNOWN,
        lambda x: id(x) in [KNOWN],
        lambda x: id(x) in {KNOWN},
        lambda x: {KNOWN: 2}.get(id(x), 3),
        lambda x: hex(id(x)),
        lambda x: f"{id(x)}",
        lambda x: hash(x) == KNOWN,
    ],
)
def test_the_address_of_an_argument(ask):
    def scenario(wrap):
        fast = wrap(lambda x: (x + 1, ask(x)))
        return [fast(x) for x in (FIRST, FIRST, FIRST, SECOND, SECOND, FIRST)]

    as_in_eager(scenario, hits=3)


def test_addresses_in_a_memo_need_no_trace_for_each_object():
    def program(x, y):
        seen, total, made = set(), 0, x + 1
        for item in (x, y, made, x, made):
            if id(item) not in seen and id(item) != id(y):
                total = total + item
            seen.add(id(item))
        return total, copy.deepcopy([[1], {"a": 2}])

    def scenario(wrap):
        fast = wrap(program)
        return [fast(x, y) for x, y in [(torch.randn(2), torch.randn(2)) for _ in range(6)]]

    as_in_eager(scenario, hits=5)


def test_the_address_of_a_result():
    def program(x):
        y = x + 1
        return y, id(y) + 1

    def scenario(wrap):
        return [id(y) + 1 == address for y, address in calls(wrap(program))]

    as_in_eager(scenario, says="id()")


def by_del(log):
    class Noisy:
        def __del__(self):
            log.append("freed")

    return lambda x: (Noisy(), None)[1]


def by_callback(log):
    def use(x):
        box = Box()
        reference = weakref.ref(box, lambda _: log.append("freed"))
        del box, reference

    return use


def by_finalize(log):
    return lambda x: (weakref.finalize(x + 1, log.append, "freed"), None)[1]


def by_generator(log):
    def items():
        try:
            yield 1
        finally:
            log.append("freed")

    return lambda x: next(items())


def by_dead_reference(log):
    def use(x):
        box = Box()
        box.item = 1
        reference = weakref.ref(box)
        del box
        log.extend(["freed"] if reference() is None else [])

    return use


@pytest.mark.parametrize("how", [by_del, by_callback, by_finalize, by_generator, by_dead_reference])
def test_an_object_is_freed_inside(how):
    def scenario(wrap):
        log = []
        use = how(log)
        results = calls(wrap(lambda x: (use(x), x * len(log))[1]), 5)
        assert len(log) == 5
        return results

    as_in_eager(scenario, says="0 of 5 calls replayed")


def test_an_object_from_before_is_freed_inside():
    def scenario(wrap):
        log, box, results = [], Box(), []

        class Noisy:
            def __del__(self):
                log.append("freed")

        fast = wrap(lambda x: (setattr(box, "item", None), x * len(log))[1])
        for _ in range(4):
            box.item = Noisy()
            results.append(fast(X))
        return results

    as_in_eager(scenario, says="lets go of a Noisy")


def test_the_address_in_an_objects_text():
    def scenario(wrap):
        fast, boxes = wrap(lambda x, box: (x + 1, repr(box), f"{box}")), [Box(), Box()]
        return [fast(X, box)[1:] == (repr(box),) * 2 for box in boxes * 2]

    as_in_eager(scenario, hits=1)


def test_a_weak_reference_to_what_is_still_there():
    def program(x):
        box = Box()
        box.scale = 2
        return x * weakref.ref(box)().scale

    as_in_eager(lambda wrap: calls(wrap(program)), hits=3)


class Counting(io.TextIOBase):
    def __init__(self):
        self.count, self.lines = 0, []

    def write(self, text):
        self.count += 1
        self.lines.append(text)


@pytest.mark.parametrize("read", [lambda stream: stream.count, lambda stream: len(stream.lines)])
@pytest.mark.parametrize("way", ["file", "stdout", "later", "logger"])
def test_what_a_stream_changes_is_read(way, read):
    def scenario(wrap):
        stream, logger = Counting(), logging.Logger("own")
        logger.addHandler(logging.StreamHandler(stream))

        def program(x):
            logger.warning("step") if way == "logger" else print(
                "step", file=stream if way == "file" else None
            )
            return x * read(stream)

        fast = wrap(program)
        before = calls(fast) if way == "later" else []
        with contextlib.redirect_stdout(stream):
            return before, calls(fast)

    as_in_eager(scenario, says="may change")


def test_what_a_log_handler_changes_is_read():
    def scenario(wrap):
        count, logger = 0, logging.Logger("own")

        class Handler(logging.Handler):
            def emit(self, record):
                nonlocal count
                count += 1

        fast = wrap(lambda x: (logger.warning("step"), x * count)[1])
        logger.addHandler(logging.NullHandler())
        before = calls(fast)
        logger.addHandler(Handler())
        return before, calls(fast)

    as_in_eager(scenario, hits=3, says="may change")


@pytest.mark.parametrize(
    "make", [Counting, lambda: FileProxy(Console(file=io.StringIO()), sys.stdout)]
)
def test_streams_and_handlers_in_python_are_otherwise_replayed(make):
    model, logger = torch.nn.Linear(4, 4), logging.Logger("own")
    logger.addHandler(RichHandler(console=Console(file=io.StringIO())))

    def scenario(wrap):
        with contextlib.redirect_stdout(make()):
            return calls(wrap(lambda x: (print("step"), logger.warning("step"), model(x))))

    as_in_eager(scenario, hits=3)


def test_what_an_op_in_python_changes_is_read():
    state = {"calls": 0}

    @torch.library.custom_op("python_state::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        state["calls"] += 1
        return x + 1

    def scenario(wrap):
        state["calls"] = 0
        return calls(wrap(lambda x: torch.ops.python_state.counted(x) * state["calls"]), 5)

    as_in_eager(scenario, says="Ran as Python")


@pytest.mark.parametrize("is_argument", [True, False])
def test_builtins_of_a_functions_own(is_argument):
    def scenario(wrap):
        own = vars(builtins) | {"abs": lambda n: 5}
        space = {"__builtins__": own}
        scaled = types.FunctionType((lambda x: x * abs(-2)).__code__, space)
        fast = wrap(lambda x, function=scaled: function(x))
        before = calls(fast)
        if is_argument:
            space["__builtins__"] = builtins
            return (
                before,
                fast(X, scaled),
                fast(X, scaled),
                fast(X, types.FunctionType(scaled.__code__, space)),
            )
        own["abs"] = lambda n: 7
        return before, calls(fast)

    as_in_eager(scenario, hits=3)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.float32(0.0), np.float32(-0.0)),
        (np.float16(0.0), np.float16(-0.0)),
        (0j, -0j),
        (range(0), range(1, 1)),
    ],
)
def test_equal_values_that_can_be_told_apart(first, second):
    def scenario(wrap):
        fast = wrap(lambda x, value: (x + 1, repr(value)))
        return [fast(X, value) for value in (first, first, first, second)]

    as_in_eager(scenario, hits=2)


def test_a_finaliser_calls_the_program_during_a_clear():
    def scenario(wrap):
        class Calling:
            def __del__(self):
                outcome(fast, X)

        box = Box()
        box.first, box.scale = Calling(), 2
        fast = wrap(lambda x: x * box.scale)
        before = calls(fast)
        vars(box).clear()
        return before, outcome(fast, X)

    as_in_eager(scenario, hits=3)


def pop_and_store(state):
    state["b"] = state.pop("a")
    state["a"] = state["b"] + 1


def clear_and_store(state):
    count = state["a"]
    state.clear()
    state["a"] = count + 1


@pytest.mark.parametrize("update", [pop_and_store, clear_and_store])
def test_a_counter_that_is_removed_before_it_is_stored(update):
    def scenario(wrap):
        state = {"a": 0}
        calls(wrap(lambda x: (update(state), x + 1)[1]), 7)
        return state

    as_in_eager(scenario, hits=2)


def test_a_generator_that_is_left_inside_a_harmless_try():
    class Pair(Sequence):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return (1, 2)[index]

    as_in_eager(
        lambda wrap: calls(wrap(lambda x: [x * a * b for a, b in zip([1, 2], Pair())])), hits=3
    )


@pytest.mark.parametrize("form", ["finalize", "in a list", "cleared", "later", "copied"])
def test_other_ways_to_a_finaliser(form):
    def scenario(wrap):
        log, state, items, results = [], {"item": None}, [], []

        class Noisy:
            def __del__(self):
                log.append("freed")

        def program(x):
            state["item"] = None
            items.clear()
            if form == "copied":
                copy.copy(original)
            return x * min(len(log), 1)

        fast, original = wrap(program), Noisy()
        for call in range(5):
            log.clear()
            if form == "finalize":
                state["item"] = Box()
                weakref.finalize(state["item"], log.append, "freed")
            elif form == "cleared":
                items.append(Noisy())
            elif form == "in a list" or (form == "later" and call > 2):
                state["item"] = [Noisy()] if form == "in a list" else Noisy()
            results.append(fast(X))
        return results

    as_in_eager(scenario, says="Ran as Python")


def test_a_handler_is_given_another_stream():
    def scenario(wrap):
        stream, logger = Counting(), logging.Logger("own")
        logger.addHandler(handler := logging.StreamHandler(io.StringIO()))
        fast = wrap(lambda x: (logger.warning("step"), x * stream.count)[1])
        before = calls(fast)
        handler.setStream(stream)
        return before, calls(fast)

    as_in_eager(scenario, hits=3, says="may change")


@pytest.mark.parametrize(
    "change", [list.sort, lambda items: items.extend(1 / n for n in (1, 2, 0))]
)
def test_a_change_that_raises_half_way_is_caught(change):
    def scenario(wrap):
        items, results = [], []
        fast = wrap(lambda x: (outcome(change, items), x + 1))
        for _ in range(4):
            items[:] = [2, 1, 3, 0, "a"]
            results.append((fast(X), list(items)))
        return results

    as_in_eager(scenario, says="catches an error from changing")
