"""From steps to a plan: decides where each buffer lives, and when tensors are made, checked and freed."""

from __future__ import annotations

import functools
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
from .instructions import CONSTANT, INPUT, Code, Instruction, operand
from .memory import plan_arena
from .restarts import draw, is_recorded_as_draw
from .sizes import Polynomial, Size
from .steps import Call, Place, Program, places
from .values import Buffer, Object, View, leaves

allocate = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def assemble(
    program: Program,
    steps: Sequence[Call | Kernel],
    addresses: Mapping[str, int],
    fallback: Callable[..., Any] | None = None,
    check_inputs: bool = False,
) -> _C.Plan:
    assembler = _Assembler(program, steps, addresses, can_restart=fallback is not None)
    for view in (x for x in program.inputs if check_inputs and isinstance(x, View)):
        assembler.code.start.append(assembler.conformity(view.buffer, None))
    assembler.add_steps()
    assembler.add_return()
    code = assembler.code
    if assembler.constants:
        folding = Folding(list(assembler.constants))
        code.start.insert(0, Instruction("fold", [code.static(folding), *(operand(INPUT, i) for i in folding.inputs)]))
    return _C.Plan(
        instructions=[*code.start, *code.body],
        words=code.words,
        statics=tuple(code.statics),
        inputs=len(program.inputs),
        temporaries=code.temporaries,
        calls_aten=any(isinstance(step, Call) for step in steps),
        fallback=fallback,
    )


class _Uses:
    """What the steps do with each buffer and object."""

    def __init__(self, steps: Sequence[Call | Kernel], outputs: Sequence[Any]) -> None:
        calls = [step for step in steps if isinstance(step, Call)]
        kernels = [step for step in steps if isinstance(step, Kernel)]
        self.lifetimes: dict[Place, tuple[int, int]] = {}
        for position, step in enumerate(steps):
            for place in places(step.arguments) if isinstance(step, Kernel) else step.reads + step.writes:
                self.lifetimes[place] = (self.lifetimes.get(place, (position,))[0], position)
        self.returned: dict[Place, Any] = {place: output for output in outputs for place in places(output)}
        # ATen may keep or return what it is given, so that cannot lie in the arena.
        self.tensors = {*self.returned, *(place for call in calls for place in call.reads + call.writes)}
        views = (x for x in leaves([outputs, [(call.args, call.kwargs) for call in calls]]) if isinstance(x, View))
        parts = [view for view in views if view != view.buffer.view]
        self.addressed = set(places([parts, [kernel.arguments for kernel in kernels]]))
        written = (x for step in steps for x in step.writes if isinstance(x, Buffer) and x.input is not None)
        self.written_inputs = dict.fromkeys(written)

    def temporaries(self) -> dict[Buffer, tuple[int, int]]:
        buffers = {x: span for x, span in self.lifetimes.items() if isinstance(x, Buffer) and x not in self.tensors}
        return {x: span for x, span in buffers.items() if x.input is None and x.recipe is None}


class _Assembler:
    def __init__(
        self, program: Program, steps: Sequence[Call | Kernel], addresses: Mapping[str, int], can_restart: bool
    ) -> None:
        self.program, self.steps, self.addresses = program, steps, addresses
        self.can_restart = can_restart
        self.code = Code(program.symbols)
        self.uses = _Uses(steps, program.outputs)
        self.offsets, self.arena_size = plan_arena(self.uses.temporaries())
        self.constants: dict[Buffer, int] = {}
        self.registers: dict[Place, int] = {}
        self.scraps: list[int] = []  # registers that only the current step needs

    def add_steps(self) -> None:
        dying: dict[int, list[Place]] = defaultdict(list)
        for place, (_, last) in self.uses.lifetimes.items():
            if place not in self.uses.returned:
                dying[last].append(place)
        for _, group in groupby(enumerate(self.steps), lambda pair: isinstance(pair[1], Kernel)):
            run = list(group)
            if kernels := [step for _, step in run if isinstance(step, Kernel)]:
                self._add_kernels(kernels)
            for position, step in run:
                if isinstance(step, Call):
                    self._add_call(step)
                self._free([self.registers[x] for x in dying[position] if x in self.registers])
        if self.uses.written_inputs:
            self._require_apart()
            self._call(torch._C._increment_version, ([buffer.view for buffer in self.uses.written_inputs],))

    def add_return(self) -> None:
        outputs = self.program.outputs
        # A tensor that is returned twice is one object.
        tensors = {view: self._object(view) for view in dict.fromkeys(x for x in outputs if isinstance(x, View))}
        operands = [tensors[x] if isinstance(x, View) else self._object(x) for x in outputs]
        self.code.body.append(Instruction("return", operands, "return " + ", ".join(map(_describe, outputs))))

    def _free(self, registers: list[int]) -> None:
        if registers or self.scraps:
            self.code.body.append(Instruction("free", registers + self.scraps))
        self.scraps = []

    def _require_apart(self) -> None:
        """Inputs are written in place, which is right only if they overlap no other."""
        operands: list[int] = []
        for x in (x for x in self.uses.lifetimes if isinstance(x, Buffer) and x.input is not None):
            size = self.code.word(x.view.span * x.dtype.itemsize)
            operands += [self._pointer(x), size, x in self.uses.written_inputs]
        self.code.start.append(Instruction("apart", operands))

    def _add_kernels(self, kernels: Sequence[Kernel]) -> None:
        """With nothing between them, so that they run in one parallel region."""
        instructions = []
        for kernel in kernels:
            operands = [self.code.word(self.addresses[kernel.body]), self.code.word(kernel.work)]
            operands += [word for argument in kernel.arguments for word in self._argument(argument)]
            buffers = dict.fromkeys(x.buffer for x in kernel.arguments if isinstance(x, View))
            results = ", ".join(repr(x.view) for x in buffers if x in kernel.writes)
            sources = ", ".join(x.name for x in buffers if x not in kernel.writes)
            instructions.append(Instruction("kernel", operands, f"{results} = {kernel.name}({sources})"))
        self.code.body += instructions

    def _argument(self, value: View | Size | float | Object) -> tuple[int, int]:
        """Two words, whose sum it is."""
        if isinstance(value, View):
            offset = value.offset * value.dtype.itemsize + self.offsets.get(value.buffer, 0)
            return self._pointer(value.buffer), self.code.word(offset)
        if isinstance(value, Object):
            op = "float" if value.kind is float else "int"
            return self.code.computed(value, op, lambda: [self._object(value)], early=value.input is not None), 0
        bits = struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value
        return self.code.word(bits), 0

    def _pointer(self, buffer: Buffer) -> int:
        if buffer in self.offsets:
            return self.code.computed("arena", "arena", lambda: [self.code.word(self.arena_size)])
        op = "mutable_pointer" if buffer in self.uses.written_inputs else "pointer"
        early = buffer.input is not None or buffer.recipe is not None
        return self.code.computed(buffer, op, lambda: [self._whole(buffer)], early=early)

    def _whole(self, place: Place) -> int:
        if place.input is not None:
            return operand(INPUT, place.input)
        if isinstance(place, Buffer) and place.recipe:
            return operand(CONSTANT, self.constants.setdefault(place, len(self.constants)))
        if isinstance(place, Buffer) and place not in self.registers:
            # In the shape in which it is returned, if it is, which spares making a second tensor for that.
            view = self.uses.returned.get(place, place.view)
            place.shape, place.strides = view.shape, view.strides
            self.registers[place] = self._call(allocate, (view.shape, view.strides, view.dtype))
        return self.registers[place]

    def _object(self, value: Any) -> int:
        if isinstance(value, Object):
            return self._whole(value)
        if isinstance(value, View):
            whole = self._whole(value.buffer)
            if value == value.buffer.view:
                return whole
            register = self._call(reinterpret, (value.buffer.view, value.shape, value.strides, value.offset))
        elif isinstance(value, Polynomial):
            register = self.code.temporary("box", [self.code.word(value)])
        elif any(isinstance(x, View | Object | Polynomial) for x in leaves(value)):
            items = [self._object(item) for item in value]
            register = self.code.temporary("list" if isinstance(value, list) else "tuple", items)
        else:
            return self.code.static(value)
        self.scraps.append(register)
        return register

    def _call(
        self, function: Any, args: Iterable[Any], kwargs: Mapping[str, Any] = {}, op: str = "call", label: str = ""
    ) -> int:
        function = function._op if isinstance(function, torch._ops.OpOverload) else function  # spares a Python frame
        operands = [self.code.static(function), self.code.static(tuple(kwargs))]
        return self.code.temporary(op, operands + [self._object(x) for x in (*args, *kwargs.values())], label)

    def _add_call(self, call: Call) -> None:
        arguments = [*map(_describe, call.args), *(f"{key}={_describe(x)}" for key, x in call.kwargs.items())]
        results = ", ".join(dict.fromkeys(place.name for place in call.writes)) or "_"
        label = f"{results} = call {getattr(call.function, '__name__', 'function')}({', '.join(arguments)})"
        if is_recorded_as_draw(call):
            pair = self._call(draw, call.args, label=label)
            result, record = (self.code.temporary("item", [pair, index]) for index in range(2))
            self.scraps += [pair, record]
        else:
            result = record = self._call(
                call.function, call.args, call.kwargs, "view" if call.is_view else "call", label
            )
        if call.effect and self.can_restart:
            self.code.body.append(Instruction("record", [self.code.static(call.effect), record]))
        self._bind(call.result, result)

    def _bind(self, result: Any, register: int) -> None:
        if not isinstance(result, Place):
            self.scraps.append(register)
            for index, item in enumerate(result or ()):
                self._bind(item, self.code.temporary("item", [register, index]))
            return
        self.registers[result] = register
        addressed = result in self.uses.addressed
        if isinstance(result, Buffer) and (addressed or result in self.uses.returned):
            repair = functools.partial(_repair, result.name, result.dtype, addressed)
            self.code.body.append(self.conformity(result, repair))

    def conformity(self, buffer: Buffer, repair: Callable[..., Any] | None) -> Instruction:
        """Meta functions sometimes have strides wrong, and kernels rely on them."""
        layout = [self.code.word(n) for n in (*buffer.shape, *buffer.strides)]
        return Instruction("conform", [self._whole(buffer), *map(self.code.static, (repair, buffer.dtype)), *layout])


def _repair(name: str, dtype: torch.dtype, addressed: bool, tensor: Any, shape: Any, strides: Any) -> Any:
    if isinstance(tensor, torch.Tensor) and tensor.shape == shape and tensor.dtype is dtype:
        return conform(tensor, shape, strides)
    if not addressed:
        return tensor
    found = f"{tensor.dtype}{list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else repr(tensor)
    cause = f"the op gave {found}, but its meta function promised {dtype}{list(shape)}"
    raise GraphtapError(cause, place=name, remedy="Correct its meta function, or use the reference backend")


def _describe(value: Any) -> str:
    return "tensor" if isinstance(value, torch.Tensor) else repr(value)
