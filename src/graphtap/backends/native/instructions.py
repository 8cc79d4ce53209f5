"""Writes the executor's instructions, and keeps its tables of words and objects: see csrc/executor.h."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .sizes import Atom, Polynomial, Size

# An operand that names an object holds its index, and in its two lowest bits the table that it is in.
INPUT, STATIC, CONSTANT, TEMPORARY = range(4)


def operand(table: int, index: int) -> int:
    return index << 2 | table


class Instruction(NamedTuple):
    op: str
    operands: list[int]
    label: str = ""  # for the listing and the profile, which leave out instructions without one


class Code:
    def __init__(self, symbols: Mapping[Size, tuple[str, int, int]]) -> None:
        self.start: list[Instruction] = []  # reads only the inputs, and changes nothing
        self.body: list[Instruction] = []
        self.words: list[int] = [0]
        self.statics: list[Any] = []
        self.temporaries = 0
        self._symbols = symbols
        self._word_of: dict[Any, int] = {0: 0}

    def static(self, value: Any) -> int:
        self.statics.append(value)
        return operand(STATIC, len(self.statics) - 1)

    def temporary(self, op: str, operands: Sequence[int], label: str = "") -> int:
        """Adds an instruction whose result is an object."""
        register = operand(TEMPORARY, self.temporaries)
        self.temporaries += 1
        self.body.append(Instruction(op, [register, *operands], label))
        return register

    def computed(self, key: Any, op: str, operands: Callable[[], Sequence[int]], *, early: bool = True) -> int:
        """Adds an instruction whose result is a word, once for each key."""
        if key not in self._word_of:
            sources = operands()
            (self.start if early else self.body).append(Instruction(op, [self._new_word(key, 0), *sources]))
        return self._word_of[key]

    def word(self, size: Size) -> int:
        if size in self._word_of:
            return self._word_of[size]
        if isinstance(size, int):
            return self._new_word(size, size)
        total = 0
        for atoms, factor in size.terms:
            factors = [*map(self._atom, atoms), *([self.word(factor)] if factor != 1 or not atoms else [])]
            term = factors[0]
            for word in factors[1:]:
                term = self._arithmetic("mul", term, word)
            total = self._arithmetic("add", total, term) if total else term
        return self._word_of.setdefault(size, total)

    def _new_word(self, key: Any, value: int) -> int:
        self.words.append(value)
        return self._word_of.setdefault(key, len(self.words) - 1)

    def _atom(self, atom: Atom) -> int:
        if atom.op != "symbol":
            return self._arithmetic(atom.op, *map(self.word, atom.args))
        op, position, dim = self._symbols[Polynomial((((atom,), 1),))]
        return self.computed(atom, op, lambda: [operand(INPUT, position), dim])

    def _arithmetic(self, op: str, *words: int) -> int:
        return self.computed((op, *words), op, lambda: words)
