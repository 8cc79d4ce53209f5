"""What `id()` gives.

The address of an object that may be another at the next call is a number that varies.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.graph import Value
from graphtap.graph.trees import all_leaves
from graphtap.monitor.state.builder import KEEP_OUT, RecordingBuilder
from graphtap.monitor.state.steps import Step, source_at

_LOWEST = 1 << 20  # no object lies below


class Addresses:
    """Comparing addresses with each other needs no node, since guards keep the same objects the
    same.

    That is all that a memo or a set of visited objects does. Any other use of an argument's address
    is replayed as arithmetic on an input, and any other use of a new object's is refused.
    """

    def __init__(self, builder: RecordingBuilder) -> None:
        self._builder = builder
        self.varying: set[int] = set()
        self._given: dict[int, int] = {}  # the numbers that the program got, by their own id
        # By address: the number, and the Step that reads it.
        self._of_old: dict[int, tuple[int, Step]] = {}
        self._of_new: dict[Value, Callable[[], Exception]] = {}
        self._keys: set[int] = set()

    def of(self, thing: object) -> int:
        """The number that the program gets for `id(thing)`."""
        builder, address = self._builder, id(thing)
        tracked = builder.tracked.get(address)
        if tracked and tracked.is_by_identity:
            number = _C.copy_number(address)
        elif address in self._of_old:
            number = self._of_old[address][0]
        elif tracked:
            step = builder.guard(id, (tracked.operand,), path=f"id({tracked.path})")
            number = builder.follow_input(address, step, step.path)
            self._of_old[address] = number, step
        else:
            number = builder.follow_input(address, address, "id")
            cause = "the program uses the id() of an object that each call makes anew"
            refusal = partial(
                NotReplayableError, cause, place=source_at(_C.user_position()), remedy=KEEP_OUT
            )
            self._of_new[builder.numbers.followed[id(number)]] = refusal
        if not (tracked and tracked.is_by_identity):
            self.varying.add(address)
        self._given[id(number)] = number
        return number

    def in_text(self, tree: object) -> None:
        """Text is about to be made of these.

        An object with no `__repr__` of its own shows its address.
        """
        for leaf in all_leaves(tree):
            if _C.type_attribute(type(leaf), "__repr__") is object.__repr__:
                self._builder.guard_identity(leaf)

    def are_all(self, *numbers: object) -> bool:
        return bool(self._given) and all(id(number) in self._given for number in numbers)

    def is_looked_for(self, key: object, container: Any) -> bool:
        """Whether `key in container` only looks for an address among those that the call has
        collected.
        """
        if not self.are_all(key) or self._builder.find(container):
            return False
        if type(container) in (list, tuple):
            return self.are_all(*container)
        return type(container) in (dict, set) and self.use_as_key(key)

    def use_as_key(self, key: object) -> bool:
        """False if it is no address, and no tuple of them."""
        parts = key if type(key) is tuple else (key,)
        if not self.are_all(*parts):
            return False
        self._keys.update(parts)
        return True

    def conclude(self) -> None:
        """Called when all other guards and checks are made."""
        builder = self._builder
        if not self._given:
            return
        for node in (
            node for outer in builder.recorder.graph.nodes for node in (outer, *outer.walk())
        ):
            for value in node.inputs:
                if value in self._of_new:
                    raise self._of_new[value]()
        builder.unwanted |= self._of_new
        keys = [
            (address, step) for address, (_, step) in self._of_old.items() if address in self._keys
        ]
        # One may be an address, and a key of the same dict.
        if keys and (kept := self._large_numbers_read()):
            for address, step in keys:
                builder.guard(dict.get, (kept, step), kept.get(address), step.path)

    def _large_numbers_read(self) -> dict[int, int]:
        builder = self._builder
        read = all_leaves(
            [step.expected for step in builder.guards if type(step.expected) in (int, tuple)]
        )
        read += [node.args[1] for node in builder.recorder.graph.nodes if node.kind == "check"]
        return {number: number for number in read if type(number) is int and number >= _LOWEST}
