"""Assembles a plan: decides where buffers live, and when tensors are made, checked and freed."""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import TypeAlias

import torch

from graphtap.compiler.constants import repair
from graphtap.compiler.definitions import define_constants
from graphtap.compiler.encoder import PlanEncoder
from graphtap.compiler.ir.operations import Argument, HostCall, Place, Procedure, Results, places
from graphtap.compiler.ir.sizes import Polynomial, hint
from graphtap.compiler.ir.values import Buffer, Object, View
from graphtap.compiler.passes.arena import plan_memory
from graphtap.compiler.plan import Builtin, Instruction, KernelAddress, Plan, Table
from graphtap.compiler.restarts import draw, is_recorded_as_draw
from graphtap.compiler.target import Launch, Target
from graphtap.graph.trees import all_leaves, leaves
from graphtap.runtime import spares
from graphtap.runtime.memory import LARGE_TENSOR

Task: TypeAlias = HostCall | Launch


def assemble(
    procedure: Procedure,
    tasks: Sequence[Task],
    target: Target,
    *,
    can_restart: bool = False,
    check_inputs: bool = False,
) -> Plan:
    """`tasks` replace the procedure's operations. A plan that `can_restart` records its effects."""
    assembler = _Assembler(procedure, tasks, target.device, can_restart)
    code = assembler.code
    if check_inputs:
        for view in leaves(list(procedure.inputs), View):
            code.start.append(assembler.conformity(view.buffer, None))
    assembler.add_tasks()
    assembler.add_return()
    constants = define_constants(list(assembler.constants), code.namer)
    if constants.results:
        frozen = [Table.INPUT.operand(position) for position in constants.inputs]
        code.start.insert(0, Instruction("fold", [code.static(Builtin.FOLD), *frozen]))
    return Plan(
        device=target.device,
        inputs=len(procedure.inputs),
        temporaries=code.temporaries,
        instructions=code.start + code.body,
        words=code.words,
        statics=code.statics,
        kernels={task.source.key: task.source for task in tasks if isinstance(task, Launch)},
        blobs=code.namer.blobs,
        constants=constants,
        calls_aten=any(isinstance(task, HostCall) for task in tasks),
    )


class _Uses:
    """What the tasks do with each buffer and object."""

    def __init__(self, tasks: Sequence[Task], outputs: Sequence[object]) -> None:
        self._tasks = tasks
        calls = [task for task in tasks if isinstance(task, HostCall)]
        kernels = [task for task in tasks if isinstance(task, Launch)]
        self.lifetimes: dict[Place, tuple[int, int]] = {}
        for position, task in enumerate(tasks):
            for place in (
                places(task.arguments) if isinstance(task, Launch) else task.reads + task.writes
            ):
                self.lifetimes[place] = (self.lifetimes.get(place, (position,))[0], position)
        self.returned = {place: output for output in outputs for place in places(output)}
        # ATen may keep or return what it is given, so that cannot lie in the arena.
        self.tensors = {
            *self.returned,
            *(place for call in calls for place in call.reads + call.writes),
        }
        views = leaves([outputs, [(call.args, call.kwargs) for call in calls]], View)
        parts = [view for view in views if view != view.buffer.view]
        self.addressed = set(places([parts, [kernel.arguments for kernel in kernels]]))
        self.addressed.update(place for call in calls if call.is_kernel for place in call.reads)
        written = (
            x
            for task in tasks
            for x in task.writes
            if isinstance(x, Buffer) and x.input is not None
        )
        self.written_inputs = dict.fromkeys(written)

    def temporaries(self) -> dict[Buffer, tuple[int, int]]:
        buffers = {
            x: span
            for x, span in self.lifetimes.items()
            if isinstance(x, Buffer) and x not in self.tensors
        }
        return {x: span for x, span in buffers.items() if x.input is None and x.recipe is None}

    def outputs_of_kernels(self) -> dict[Buffer, int]:
        """The outputs that the plan itself allocates, each with the task that first writes it."""
        return {
            x: first
            for x, (first, _) in self.lifetimes.items()
            if isinstance(x, Buffer) and x in self.returned and x.input is None
            if isinstance(task := self._tasks[first], Launch) and x in task.writes
        }

    def successors(self) -> dict[Buffer, Buffer]:
        """For a temporary that is last read to compute an output in its place, that output."""
        temporaries, outputs = self.temporaries(), self.outputs_of_kernels()
        found: dict[Buffer, Buffer] = {}
        for position, task in enumerate(self._tasks):
            for result, operand in task.overwritable if isinstance(task, Launch) else ():
                is_spent = operand in temporaries and temporaries[operand][1] == position
                if is_spent and operand not in found and outputs.get(result) == position:
                    found[operand] = result
                    del outputs[result]
        return found


class _Assembler:
    def __init__(
        self, procedure: Procedure, tasks: Sequence[Task], device: torch.device, can_restart: bool
    ) -> None:
        self.procedure, self.tasks, self.device = procedure, tasks, device
        self.can_restart = can_restart
        self.code = PlanEncoder(procedure.symbols)
        self.uses = _Uses(tasks, procedure.outputs)
        self.homes, self.arena_size = plan_memory(
            self.uses.temporaries(), self.uses.outputs_of_kernels(), self.uses.successors()
        )
        self.constants: dict[Buffer, int] = {}
        self.registers: dict[Place, int] = {}
        self.scraps: list[int] = []  # registers that only the current task needs
        self.has_spares = device.type == "cpu"  # perhaps: see runtime/spares.py

    def add_tasks(self) -> None:
        dying: dict[int, list[Place]] = defaultdict(list)
        for place, (_, last) in self.uses.lifetimes.items():
            if place not in self.uses.returned:
                dying[last].append(place)
        for _, group in groupby(enumerate(self.tasks), lambda pair: isinstance(pair[1], Launch)):
            run = list(group)
            if kernels := [task for _, task in run if isinstance(task, Launch)]:
                self._add_kernels(kernels)
            for position, task in run:
                if isinstance(task, HostCall):
                    self._add_call(task)
                self._free([self.registers[x] for x in dying[position] if x in self.registers])
        if self.uses.written_inputs:
            self._require_apart()
            self._call(
                torch._C._increment_version, ([buffer.view for buffer in self.uses.written_inputs],)
            )

    def add_return(self) -> None:
        outputs = self.procedure.outputs
        # A tensor that is returned twice is one object.
        tensors = {
            view: self._object(view)
            for view in dict.fromkeys(x for x in outputs if isinstance(x, View))
        }
        operands = [tensors[x] if isinstance(x, View) else self._object(x) for x in outputs]
        self.code.body.append(
            Instruction("return", operands, "return " + ", ".join(map(_describe, outputs)))
        )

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

    def _add_kernels(self, kernels: Sequence[Launch]) -> None:
        """With nothing between them, so that they run in one parallel region."""
        instructions = []
        for kernel in kernels:
            operands = [
                self.code.word(KernelAddress(kernel.source.key)),
                self.code.word(kernel.work),
            ]
            operands += [word for argument in kernel.arguments for word in self._argument(argument)]
            buffers = dict.fromkeys(x.buffer for x in kernel.arguments if isinstance(x, View))
            results = ", ".join(repr(x.view) for x in buffers if x in kernel.writes)
            sources = ", ".join(x.name for x in buffers if x not in kernel.writes)
            instructions.append(
                Instruction("kernel", operands, f"{results} = {kernel.name}({sources})")
            )
        self.code.body += instructions

    def _argument(self, value: Argument) -> tuple[int, int]:
        """Two words, whose sum it is."""
        if isinstance(value, View):
            home, start = self.homes.get(value.buffer, (value.buffer, 0))
            return self._pointer(home), self.code.word(start + value.offset * value.dtype.itemsize)
        if isinstance(value, Object):
            op = "float" if value.kind is float else "int"
            return self.code.computed(
                value, op, lambda: [self._object(value)], early=value.input is not None
            ), 0
        bits = struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value
        return self.code.word(bits), 0

    def _pointer(self, buffer: Buffer | None) -> int:
        """None stands for the arena."""
        if buffer is None:
            return self.code.computed("arena", "arena", lambda: [self.code.word(self.arena_size)])
        op = "mutable_pointer" if buffer in self.uses.written_inputs else "pointer"
        early = buffer.input is not None or buffer.recipe is not None
        return self.code.computed(buffer, op, lambda: [self._whole(buffer)], early=early)

    def _whole(self, place: Place) -> int:
        if place.input is not None:
            return Table.INPUT.operand(place.input)
        if isinstance(place, Buffer) and place.recipe:
            return Table.CONSTANT.operand(self.constants.setdefault(place, len(self.constants)))
        if isinstance(place, Buffer) and place not in self.registers:
            # In the shape in which it is returned, if it is, to spare a second tensor for that.
            view = self.uses.returned.get(place, place.view)
            assert isinstance(view, View)
            place.shape, place.strides = view.shape, view.strides
            may_be_spare = self.has_spares and _bytes([place]) >= LARGE_TENSOR
            allocate = Builtin.ALLOCATE_LARGE if may_be_spare else Builtin.ALLOCATE
            self.registers[place] = self._call(allocate, (view.shape, view.strides, view.dtype))
        return self.registers[place]

    def _object(self, value: object) -> int:
        if isinstance(value, Object):
            return self._whole(value)
        if isinstance(value, View):
            whole = self._whole(value.buffer)
            if value == value.buffer.view:
                return whole
            register = self._call(
                Builtin.REINTERPRET, (value.buffer.view, value.shape, value.strides, value.offset)
            )
        elif isinstance(value, Polynomial):
            register = self.code.temporary("box", [self.code.word(value)])
        elif any(isinstance(x, View | Object | Polynomial) for x in all_leaves(value)):
            assert isinstance(value, list | tuple)
            items = [self._object(item) for item in value]
            register = self.code.temporary("list" if isinstance(value, list) else "tuple", items)
        else:
            return self.code.static(value)
        self.scraps.append(register)
        return register

    def _call(
        self,
        function: Callable[..., object] | Builtin,
        args: Iterable[object],
        kwargs: Mapping[str, object] = {},
        op: str = "call",
        label: str = "",
    ) -> int:
        operands = [self.code.static(function), self.code.static(tuple(kwargs))]
        return self.code.temporary(
            op, operands + [self._object(x) for x in (*args, *kwargs.values())], label
        )

    def _add_call(self, call: HostCall) -> None:
        arguments = [
            *map(_describe, call.args),
            *(f"{key}={_describe(x)}" for key, x in call.kwargs.items()),
        ]
        results = ", ".join(dict.fromkeys(place.name for place in call.writes)) or "_"
        name = getattr(call.function, "__name__", "function")
        label = f"{results} = call {name}({', '.join(arguments)})"
        if self.has_spares and (size := _bytes(places(call.result))) >= LARGE_TENSOR:
            self.scraps.append(self._call(spares.make_way, (size,)))
        if is_recorded_as_draw(call, self.device):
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

    def _bind(self, result: Results, register: int) -> None:
        if not isinstance(result, Place):
            self.scraps.append(register)
            for index, item in enumerate(result or ()):
                self._bind(item, self.code.temporary("item", [register, index]))
            return
        self.registers[result] = register
        addressed = result in self.uses.addressed
        if isinstance(result, Buffer) and (addressed or result in self.uses.returned):
            on_mismatch = functools.partial(repair, result.name, result.dtype, addressed)
            self.code.body.append(self.conformity(result, on_mismatch))

    def conformity(self, buffer: Buffer, on_mismatch: Callable[..., object] | None) -> Instruction:
        """Meta functions sometimes have strides wrong, and kernels rely on them."""
        layout = [self.code.word(n) for n in (*buffer.shape, *buffer.strides)]
        return Instruction(
            "conform",
            [self._whole(buffer), *map(self.code.static, (on_mismatch, buffer.dtype)), *layout],
        )


def _bytes(made: Iterable[Place]) -> int:
    buffers = (x for x in made if isinstance(x, Buffer) and not x.borrowed)
    return sum(hint(buffer.view.span) * buffer.dtype.itemsize for buffer in buffers)


def _describe(value: object) -> str:
    return "tensor" if isinstance(value, torch.Tensor) else repr(value)
