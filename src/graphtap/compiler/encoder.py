"""Writes a plan's instructions, and fills its tables of words and statics."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

from graphtap.compiler.ir.operations import SymbolSource
from graphtap.compiler.ir.sizes import Atom, Polynomial, Size
from graphtap.compiler.names import Namer
from graphtap.compiler.plan import Instruction, KernelAddress, Table


class PlanEncoder:
    def __init__(self, symbols: Mapping[Size, SymbolSource]) -> None:
        self.start: list[Instruction] = []  # reads only the inputs, and changes nothing
        self.body: list[Instruction] = []
        self.words: list[int | KernelAddress] = [0]
        self.statics: list[object] = []
        self.temporaries = 0
        self.namer = Namer()
        self._symbols = symbols
        self._word_of: dict[Hashable, int] = {0: 0}

    def static(self, value: object) -> int:
        self.statics.append(self.namer.static(value))
        return Table.STATIC.operand(len(self.statics) - 1)

    def temporary(self, op: str, operands: Sequence[int], label: str = "") -> int:
        """Adds an instruction whose result is an object."""
        register = Table.TEMPORARY.operand(self.temporaries)
        self.temporaries += 1
        self.body.append(Instruction(op, [register, *operands], label))
        return register

    def computed(
        self, key: Hashable, op: str, operands: Callable[[], Sequence[int]], *, early: bool = True
    ) -> int:
        """Adds an instruction whose result is a word, once for each key."""
        if key not in self._word_of:
            sources = operands()
            (self.start if early else self.body).append(
                Instruction(op, [self._new_word(key, 0), *sources])
            )
        return self._word_of[key]

    def word(self, size: Size | KernelAddress) -> int:
        if size in self._word_of:
            return self._word_of[size]
        if isinstance(size, int | KernelAddress):
            return self._new_word(size, size)
        total = 0
        for atoms, factor in size.terms:
            factors = [self._atom(atom) for atom in atoms]
            if factor != 1 or not atoms:
                factors.append(self.word(factor))
            term = factors[0]
            for word in factors[1:]:
                term = self._arithmetic("mul", term, word)
            total = self._arithmetic("add", total, term) if total else term
        return self._word_of.setdefault(size, total)

    def _new_word(self, key: Hashable, value: int | KernelAddress) -> int:
        self.words.append(value)
        return self._word_of.setdefault(key, len(self.words) - 1)

    def _atom(self, atom: Atom) -> int:
        if atom.op != "symbol":
            return self._arithmetic(atom.op, *map(self.word, atom.args))
        op, position, dim = self._symbols[Polynomial((((atom,), 1),))]
        return self.computed(atom, op, lambda: [Table.INPUT.operand(position), dim])

    def _arithmetic(self, op: str, *words: int) -> int:
        return self.computed((op, *words), op, lambda: words)
