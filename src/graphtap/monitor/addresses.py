"""What `id()` gives. The address of an object that may be another at the next call is a number that varies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from graphtap import _C
from graphtap.errors import NotReplayableError
from graphtap.graph import Value
from graphtap.graph.trees import all_leaves
from graphtap.monitor.steps import Step, source_at
from graphtap.monitor.world import KEEP_OUT, World

_LOWEST = 1 << 20  # no object lies below


class Addresses:
    """Comparing addresses with each other needs no node, since guards keep the same objects the same.

    That is all that a memo or a set of visited objects does. Any other use of an argument's address is replayed as
    arithmetic on an input, and any other use of a new object's is refused.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self.varying: set[int] = set()
        self._given: dict[int, int] = {}  # the numbers that the program got, by their own id
        self._of_old: dict[int, tuple[int, Step]] = {}  # by address: the number, and the Step that reads it
        self._of_new: dict[Value, Callable[[], Exception]] = {}
        self._keys: set[int] = set()

    def of(self, thing: Any) -> int:
        """The number that the program gets for `id(thing)`."""
        world, address = self._world, id(thing)
        old = world.old.get(address)
        if old and old.is_pinned:
            number = _C.copy_number(address)
        elif address in self._of_old:
            number = self._of_old[address][0]
        elif old:
            step = world.guard(id, (old.operand,), path=f"id({old.path})")
            number = world.follow_input(address, step, step.path)
            self._of_old[address] = number, step
        else:
            number = world.follow_input(address, address, "id")
            cause = "the program uses the id() of an object that each call makes anew"
            refusal = partial(NotReplayableError, cause, place=source_at(_C.user_position()), remedy=KEEP_OUT)
            self._of_new[world.numbers.followed[id(number)]] = refusal
        if not (old and old.is_pinned):
            self.varying.add(address)
        self._given[id(number)] = number
        return number

    def in_text(self, tree: Any) -> None:
        """Text is about to be made of these. An object with no `__repr__` of its own shows its address."""
        for leaf in all_leaves(tree):
            if _C.type_attribute(type(leaf), "__repr__") is object.__repr__:
                self._world.hold_fast(leaf)

    def are_all(self, *numbers: Any) -> bool:
        return bool(self._given) and all(id(number) in self._given for number in numbers)

    def is_looked_for(self, key: Any, container: Any) -> bool:
        """Whether `key in container` only looks for an address among those that the call has collected."""
        if not self.are_all(key) or self._world.find(container):
            return False
        if type(container) in (list, tuple):
            return self.are_all(*container)
        return type(container) in (dict, set) and self.use_as_key(key)

    def use_as_key(self, key: Any) -> bool:
        """False if it is no address, and no tuple of them."""
        parts = key if type(key) is tuple else (key,)
        if not self.are_all(*parts):
            return False
        self._keys.update(parts)
        return True

    def conclude(self) -> None:
        """Called when all other guards and checks are made."""
        world = self._world
        if not self._given:
            return
        for node in (node for outer in world.recorder.graph.nodes for node in (outer, *outer.walk())):
            for value in node.inputs:
                if value in self._of_new:
                    raise self._of_new[value]()
        world.unwanted |= self._of_new
        keys = [(address, step) for address, (_, step) in self._of_old.items() if address in self._keys]
        if keys and (kept := self._large_numbers_read()):  # one may be an address, and a key of the same dict
            for address, step in keys:
                world.guard(dict.get, (kept, step), kept.get(address), step.path)

    def _large_numbers_read(self) -> dict[int, int]:
        world = self._world
        read = all_leaves([step.expected for step in world.guards if type(step.expected) in (int, tuple)])
        read += [node.args[1] for node in world.recorder.graph.nodes if node.kind == "check"]
        return {number: number for number in read if type(number) is int and number >= _LOWEST}
