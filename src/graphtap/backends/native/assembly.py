"""From steps to the flat list of instructions that the executor runs: see csrc/executor.h."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch

from graphtap import _C
from graphtap.errors import GraphtapError

from .codegen import Kernel
from .folding import Folding, conform
from .memory import plan_arena
from .sizes import Atom, Polynomial, Size
from .steps import Call, Place, Program, places
from .values import Buffer, Object, View, leaves

# An operand that names an object holds its index, and in its two lowest bits the table that it is in.
INPUT, STATIC, CONSTANT, TEMPORARY = range(4)
# What `conform` does with a tensor of another shape or dtype.
RAISE, IGNORE, FALL_BACK = range(3)

allocate = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def _conformer(buffer: Buffer, mismatch: int) -> Callable[..., Any]:
    name, dtype = buffer.name, buffer.dtype

    def conformed(tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        if isinstance(tensor, torch.Tensor) and tensor.shape == shape and tensor.dtype is dtype:
            return conform(tensor, shape, strides)
        if mismatch == IGNORE:
            return tensor
        found = f"{tensor.dtype}{list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else repr(tensor)
        cause = f"the op gave {found}, but its meta function promised {dtype}{list(shape)}"
        raise GraphtapError(cause, place=name, remedy="Correct its meta function, or use the reference backend")

    return conformed


def _describe(value: Any) -> str:
    return "tensor" if isinstance(value, torch.Tensor) else repr(value)


class Assembler:
    def __init__(self, program: Program, steps: Sequence[Call | Kernel], addresses: Mapping[str, int]) -> None:
        self.program, self.steps, self.addresses = program, steps, addresses
        self.words: list[int] = [0]
        self.word_of: dict[Any, int] = {0: 0}
        self.statics: list[Any] = []
        self.constants: dict[Buffer, int] = {}
        self.registers: dict[Place, int] = {}
        self.temporaries = 0
        self.scraps: list[int] = []  # registers that are needed only for the current call
        # The start can fall back on another plan, since it changes nothing.
        self.start: list[tuple[str, list[int], str]] = []
        self.body: list[tuple[str, list[int], str]] = []
        self.lifetimes: dict[Place, tuple[int, int]] = {}
        for position, step in enumerate(steps):
            for place in places(step.arguments) if isinstance(step, Kernel) else step.reads + step.writes:
                self.lifetimes[place] = (self.lifetimes.get(place, (position,))[0], position)
        calls = [step for step in steps if isinstance(step, Call)]
        self.returned = set(places(program.outputs))
        self.made_by_calls = {place for call in calls for place in call.writes}
        self.tensors = self.returned | self.made_by_calls | {place for call in calls for place in call.reads}
        self.addressed = set(places([step.arguments for step in steps if isinstance(step, Kernel)]))
        views = leaves([program.outputs, [(call.args, call.kwargs) for call in calls]])
        self.addressed |= {x.buffer for x in views if isinstance(x, View) and x != x.buffer.view}
        written = (buffer for step in steps if isinstance(step, Kernel) for buffer in step.writes)
        self.written = dict.fromkeys(buffer for buffer in written if buffer.input is not None)
        self.offsets, self.arena_size = plan_arena(
            {x: span for x, span in self.lifetimes.items() if isinstance(x, Buffer) and self._in_arena(x)}
        )

    def _in_arena(self, buffer: Buffer) -> bool:
        return buffer.input is None and buffer.recipe is None and buffer not in self.tensors

    def plan(self, fallback: Callable[..., Any] | None, *, check_inputs: bool = False) -> _C.Plan:
        for view in (x for x in self.program.inputs if check_inputs and isinstance(x, View)):
            self._conform(self.start, view.buffer, FALL_BACK)
        self._emit_steps()
        folding = Folding(list(self.constants))
        first = [("fold", [self._static(folding), *(at << 2 | INPUT for at in folding.inputs)], "")]
        return _C.Plan(
            instructions=first * bool(self.constants) + self.start + self.body,
            words=self.words,
            statics=tuple(self.statics),
            inputs=len(self.program.inputs),
            temporaries=self.temporaries,
            calls_aten=any(isinstance(step, Call) for step in self.steps),
            fallback=fallback,
        )

    def _emit_steps(self) -> None:
        dying: dict[int, list[Place]] = defaultdict(list)
        for place, (_, last) in self.lifetimes.items():
            dying[last] += [place] * (place not in self.returned)
        for is_kernel, group in groupby(enumerate(self.steps), lambda pair: isinstance(pair[1], Kernel) or pair[0] + 2):
            run = list(group)
            if is_kernel is True:
                self._kernels([step for _, step in run if isinstance(step, Kernel)])
            elif isinstance(run[0][1], Call):
                self._call_step(run[0][1])
            dead = [self.registers[x] for position, _ in run for x in dying[position] if x in self.registers]
            self.body += [("free", dead + self.scraps, "")] * bool(dead + self.scraps)
            self.scraps = []
        if self.written:
            self._check_apart()
            self._call(torch._C._increment_version, ([buffer.view for buffer in self.written],))
        for buffer in places(self.program.outputs):
            self._allocate(buffer)  # an empty one, which no step has written
        label = "return " + ", ".join(map(_describe, self.program.outputs))
        self.body.append(("return", [self._object(output) for output in self._memoized_outputs()], label))

    def _memoized_outputs(self) -> Iterable[Any]:
        """A tensor that is returned twice is one object."""
        made: dict[View, Object] = {}
        for output in self.program.outputs:
            if isinstance(output, View) and output not in made:
                made[output] = Object(output.buffer.name)
                self.registers[made[output]] = self._object(output)
            yield made[output] if isinstance(output, View) else output

    def _check_apart(self) -> None:
        """Kernels write inputs in place, which is right only if these overlap no other."""
        used = [x.buffer for x in self.program.inputs if isinstance(x, View) and x.buffer in self.lifetimes]
        extents = ((self._pointer(x), self._word(x.view.span * x.dtype.itemsize), int(x in self.written)) for x in used)
        operands = [operand for extent in extents for operand in extent]
        self.start.append(("apart", operands, ""))

    def _kernels(self, kernels: Sequence[Kernel]) -> None:
        for kernel in kernels:
            for buffer in places(kernel.arguments):
                self._allocate(buffer)
        instructions = []
        for kernel in kernels:
            operands = [self._word(self.addresses[kernel.body]), self._word(kernel.work)]
            operands += [word for argument in kernel.arguments for word in self._argument(argument)]
            views = dict.fromkeys(x.buffer for x in kernel.arguments if isinstance(x, View))
            results = ", ".join(f"{x.name}{list(x.shape)}" for x in views if x in kernel.writes)
            sources = ", ".join(x.name for x in views if x not in kernel.writes)
            instructions.append(("kernel", operands, f"{results} = {kernel.name}({sources})"))
        self.body += instructions

    def _allocate(self, buffer: Place) -> None:
        if not isinstance(buffer, Buffer) or buffer in self.registers or buffer not in self.tensors:
            return
        if buffer.input is None and buffer.recipe is None:
            # As it is returned, if it is, which spares making a second tensor for that.
            returned = (x for x in self.program.outputs if isinstance(x, View) and x.buffer is buffer)
            view = next(returned, buffer.view) if buffer in self.returned else buffer.view
            buffer.shape, buffer.strides = view.shape, view.strides
            self.registers[buffer] = self._call(allocate, (view.shape, view.strides, view.dtype))

    def _argument(self, value: View | Size | float | Object) -> tuple[int, int]:
        """Two words, whose sum it is."""
        if isinstance(value, View):
            offset = value.offset * value.dtype.itemsize + self.offsets.get(value.buffer, 0)
            return self._pointer(value.buffer), self._word(offset)
        if isinstance(value, Object):
            op = "float" if value.kind is float else "int"
            return self._computed(value, self._section(value), op, lambda: [self._object(value)]), 0
        return self._word(struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value), 0

    def _section(self, place: Place) -> list[tuple[str, list[int], str]]:
        return self.body if place in self.registers else self.start

    def _pointer(self, buffer: Buffer) -> int:
        if buffer in self.offsets:
            return self._computed("arena", self.start, "arena", lambda: [self._word(self.arena_size)])
        op = "mutable_pointer" if buffer in self.written else "pointer"
        return self._computed(buffer, self._section(buffer), op, lambda: [self._object(buffer.view)])

    def _computed(self, key: Any, section: list[Any], op: str, operands: Callable[[], list[int]]) -> int:
        if key not in self.word_of:
            sources = operands()
            self.word_of[key] = len(self.words)
            self.words.append(0)
            section.append((op, [self.word_of[key], *sources], ""))
        return self.word_of[key]

    def _word(self, size: Size) -> int:
        if size not in self.word_of and isinstance(size, int):
            self.word_of[size] = len(self.words)
            self.words.append(size)
        elif size not in self.word_of and isinstance(size, Polynomial):
            total = 0
            for atoms, factor in reversed(size.terms):
                term = self._word(factor) if factor != 1 or not atoms else None
                for word in map(self._atom, atoms):
                    term = word if term is None else self._arithmetic("mul", term, word)
                assert term is not None
                total = self._arithmetic("add", total, term) if total else term
            self.word_of[size] = total
        return self.word_of[size]

    def _atom(self, atom: Atom) -> int:
        if atom.op != "symbol":
            return self._arithmetic(atom.op, *map(self._word, atom.args))
        op, position, dim = self.program.symbols[Polynomial((((atom,), 1),))]
        return self._computed(atom, self.start, op, lambda: [position << 2 | INPUT, dim])

    def _arithmetic(self, op: str, *words: int) -> int:
        return self._computed((op, *words), self.start, op, lambda: list(words))

    def _static(self, value: Any) -> int:
        self.statics.append(value)
        return (len(self.statics) - 1) << 2 | STATIC

    def _register(self) -> int:
        self.temporaries += 1
        return (self.temporaries - 1) << 2 | TEMPORARY

    def _object(self, value: Any) -> int:
        if isinstance(value, View) and value != value.buffer.view:
            self.scraps.append(self._call(reinterpret, (value.buffer.view, value.shape, value.strides, value.offset)))
            return self.scraps[-1]
        if isinstance(value, View | Object):
            place = value.buffer if isinstance(value, View) else value
            if isinstance(place, Buffer) and place.recipe:
                return self.constants.setdefault(place, len(self.constants)) << 2 | CONSTANT
            self._allocate(place)
            return self.registers[place] if place.input is None else place.input << 2 | INPUT
        if not any(isinstance(x, View | Object | Polynomial) for x in leaves(value)):
            return self._static(value)
        if isinstance(value, Polynomial):
            op, operands = "box", [self._word(value)]
        else:
            op, operands = "list" if isinstance(value, list) else "tuple", [self._object(item) for item in value]
        self.scraps.append(self._register())
        self.body.append((op, [self.scraps[-1], *operands], ""))
        return self.scraps[-1]

    def _call(
        self, function: Any, args: Iterable[Any], kwargs: Mapping[str, Any] = {}, op: str = "call", label: str = ""
    ) -> int:
        function = function._op if isinstance(function, torch._ops.OpOverload) else function  # spares a Python frame
        operands = [self._static(function), self._static(tuple(kwargs))]
        operands += [self._object(value) for value in (*args, *kwargs.values())]
        register = self._register()
        self.body.append((op, [register, *operands], label))
        return register

    def _call_step(self, call: Call) -> None:
        arguments = [*map(_describe, call.args), *(f"{key}={_describe(x)}" for key, x in call.kwargs.items())]
        results = ", ".join(dict.fromkeys(place.name for place in call.writes))
        label = f"{results} = call {getattr(call.function, '__name__', call.function)}({', '.join(arguments)})"
        self._bind(
            call.result, self._call(call.function, call.args, call.kwargs, "view" if call.is_view else "call", label)
        )

    def _bind(self, result: Any, register: int) -> None:
        if not isinstance(result, Place):
            self.scraps.append(register)
            for index, item in enumerate(result or ()):
                self.body.append(("item", [target := self._register(), register, index], ""))
                self._bind(item, target)
            return
        self.registers[result] = register
        if isinstance(result, Buffer) and (result in self.addressed or result in self.returned):
            self._conform(self.body, result, RAISE if result in self.addressed else IGNORE)

    def _conform(self, section: list[Any], buffer: Buffer, mismatch: int) -> None:
        """Meta functions sometimes have strides wrong, and kernels rely on them."""
        repair = None if mismatch == FALL_BACK else _conformer(buffer, mismatch)
        layout = [self._word(n) for n in (*buffer.shape, *buffer.strides)]
        operands = [self._object(buffer.view), self._static(repair), self._static(buffer.dtype), *layout]
        section.append(("conform", operands, ""))
