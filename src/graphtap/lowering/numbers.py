"""The numbers of a segment.

Python computes them before the graph runs, in code that is generated here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphtap.errors import CheckFailedError
from graphtap.graph.targets import expect
from graphtap.graph.trees import leaves


@dataclass(eq=False, slots=True)
class Number:
    """A Python object that is known only at run time, when `code` gives it."""

    example: Any
    code: str
    symbolic: object = None  # a SymInt, SymFloat or SymBool that stands for it, once one is needed


class Prologue:
    """Writes the function that takes a segment's inputs, tests that a plan holds for them, and
    calls it.
    """

    def __init__(self, count: int) -> None:
        self.parameters = [f"input{i}" for i in range(count)]
        self.lines: list[str] = []
        self.namespace: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._computed: dict[str, str] = {}
        self._conditions: set[str] = set()

    def code(self, tree: object) -> str:
        """An expression for a tree of Numbers and constants. No text of the user's goes into it."""
        if type(tree) is Number:
            return tree.code
        if type(tree) in (int, bool, type(None)):
            return repr(tree)
        if isinstance(tree, (tuple, list)) and leaves(tree, Number):
            items = "".join(f"{self.code(item)}, " for item in tree)
            return f"[{items}]" if isinstance(tree, list) else f"({items})"
        if type(tree) is slice:
            return (
                f"slice{self.code((tree.start, tree.stop, tree.step))}"
                if leaves(tree, Number)
                else self._name(tree)
            )
        return self._name(tree)

    def _name(self, thing: object) -> str:
        name = self._names.setdefault(id(thing), f"known{len(self._names)}")
        self.namespace[name] = thing
        return name

    def call(
        self,
        target: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
        result: object,
    ) -> Number:
        keywords = [f"**{{{self._name(key)}: {self.code(item)}}}" for key, item in kwargs.items()]
        code = f"{self._name(target)}({', '.join([*map(self.code, args), *keywords])})"
        if code not in self._computed:
            self._computed[code] = f"number{len(self._computed)}"
            self.lines.append(f"{self._computed[code]} = {code}")
        return Number(result, self._computed[code])

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f"if not ({condition}): return None")

    def pin(self, number: Number) -> None:
        if type(number.example) in (bool, type(None), type):
            self.require(f"{number.code} is {self.code(number.example)}")
        elif type(number.example) is int:
            self.require(f"{number.code} == {number.example} and type({number.code}) is int")
        else:
            self.require(f"{self._name(_is_same)}({number.code}, {self._name(number.example)})")

    def pin_type(self, number: Number) -> None:
        """`max(1, x)` is an int or a float, and a tensor's dtype may depend on which."""
        if number.code not in self.parameters:
            self.require(f"type({number.code}) is {self._name(type(number.example))}")

    def source(
        self, arguments: list[str], results: list[str | None], without_autocast: bool
    ) -> str | None:
        """None where the plan can stand for the segment as it is.

        A result that is None is the plan's next.
        """
        if (
            not self.lines
            and arguments == self.parameters
            and not any(results)
            and not without_autocast
        ):
            return None
        body = []
        if self.lines:
            # An error here may come of a branch that would not have been taken.
            body += [
                "try:",
                *(f"    {line}" for line in self.lines),
                "except (ArithmeticError, ValueError):",
            ]
            body += ["    return None"]
        call = f"results = plan({', '.join(arguments)})"
        body += ["with without_autocast():", f"    {call}"] if without_autocast else [call]
        if any(results):
            positions = iter(range(len(results)))
            items = "".join(f"{code or f'results[{next(positions)}]'}, " for code in results)
            body += [f"results = ({items})"]
        return "\n    ".join(
            [f"def linked({', '.join(self.parameters)}):", *body, "return results"]
        )


def _is_same(value: object, expected: object) -> bool:
    try:
        expect(value, expected)
    except CheckFailedError:
        return False
    return True
