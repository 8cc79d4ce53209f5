"""Numbers that vary between calls. Each is a real int or float that we know by its identity.

Arithmetic on one becomes a node of the graph, a comparison becomes a check, and any other use
specialises on it: a check that it has this very value.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphtap import _C
from graphtap.graph import Value, Varies
from graphtap.graph.trees import leaves
from graphtap.monitor.state import kinds
from graphtap.recorder import Recorder
from graphtap.signals import reraise_interrupt

Pending = Callable[[Any], object] | None
_MOST_ITEMS = 256  # of a list whose numbers are followed one by one


class Numbers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.followed = recorder.followed
        self._alive: list[object] = []  # so that no other object gets one of their ids

    def tag(self, value: Value) -> object:
        """An object that stands for `value` and nothing else, or None if there cannot be one."""
        sample, recorder = value.sample, self._recorder
        if type(sample) is list and _are_few_numbers(sample):
            recorder.check(recorder.compute(len, (value,), len(sample)))
            return [
                self.tag(recorder.compute(operator.getitem, (value, i), item))
                for i, item in enumerate(sample)
            ]
        is_own_object = isinstance(sample, np.number | np.ndarray) or (
            type(sample) is str and len(sample) > 1
        )
        if type(sample) not in (int, float) and not is_own_object:
            return None
        if type(sample) is str:
            tagged: object = sample[:1] + sample[1:]
        else:
            tagged = sample.copy() if isinstance(sample, np.number) else _C.copy_number(sample)
        self._alive.append(tagged)
        self.followed[id(tagged)] = value
        return tagged

    def specialise(self, thing: object) -> None:
        if type(thing) is not np.ndarray and (value := self.followed.pop(id(thing), None)):
            self._recorder.check(value)

    def is_data(self, thing: object) -> bool:
        """Whether it came out of a tensor or a generator, so that a check on its value would hardly
        ever hold.
        """
        return id(thing) in self.followed and self.followed[id(thing)].varies >= Varies.WITH_DATA

    def among(self, tree: object) -> bool:
        """Whether `tree` holds a followed number, and only plain values otherwise."""
        if not self.followed:
            return False
        found = _flat(tree, 0)
        return any(id(leaf) in self.followed for leaf in found) and all(map(kinds.is_plain, found))

    def compute(
        self, function: Callable[..., object], args: tuple[object, ...], type_varies: bool = False
    ) -> Pending:
        """The program is about to compute `function(*args)`.

        Gives it a followed result in place of its own.
        """
        try:
            with np.errstate(all="raise"):  # rather than warn before the program does
                result = function(*args)
        except Exception as error:
            reraise_interrupt(error)
            result = _C.MISSING  # and so will the program's
        if result is _C.MISSING or not kinds.is_plain(result):
            for leaf in _flat(args, 0):
                self.specialise(leaf)
            return None
        tagged = self.result(self._recorder.compute(function, args, result), type_varies)
        return None if tagged is None else lambda _: tagged

    def result(self, value: Value, type_varies: bool = False) -> Any:
        """Follow a value, or check it if it cannot be followed."""
        tagged = self.tag(value) if type(value) is Value else None
        if tagged is None:
            for part in leaves(value, Value):
                self._recorder.check(part)
        elif type_varies:
            self._recorder.check(self._recorder.compute(type, (value,), type(value.sample)))
        return tagged


def _are_few_numbers(items: list[object]) -> bool:
    is_short = len(items) <= _MOST_ITEMS and len(_flat(items, 0)) <= _MOST_ITEMS
    return is_short and all(
        _are_few_numbers(item) if type(item) is list else type(item) in (int, float)
        for item in items
    )


def _flat(tree: object, depth: int) -> list[object]:
    if type(tree) is list or (isinstance(tree, tuple) and depth < 8):
        return [leaf for item in tree for leaf in _flat(item, depth + 1)] if depth < 8 else [tree]
    return [tree]
