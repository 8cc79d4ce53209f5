"""Lowers calls whose sizes vary, by making them again on fake tensors with symbolic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any

import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from graphtap.errors import CheckFailedError
from graphtap.graph import Mode, Node, Value
from graphtap.graph.modes import switched
from graphtap.graph.op_facts import Op, facts_of
from graphtap.graph.trees import leaves, map_tree
from graphtap.lowering import scalars
from graphtap.lowering.conditions import require_sizes
from graphtap.lowering.functionaliser import Slot
from graphtap.lowering.layouts import Layouts, Size
from graphtap.lowering.numbers import Number
from graphtap.lowering.segment import Segment
from graphtap.lowering.static import StaticLowering, example_of
from graphtap.lowering.writes import LoweringError, rule_of
from graphtap.recorder.answers import may_stop_aliasing
from graphtap.runtime.warning_filter import WarningTrap

aten = torch.ops.aten

_INT64 = torch.iinfo(torch.int64)
_SYMBOLIC = (SymInt, SymFloat, SymBool)
# On ints, these mean for symbols exactly what they mean in Python. Any other arithmetic is left to
# the prologue.
_ON_INTS: dict[object, Any] = {
    **{
        f: f
        for name in "add sub mul floordiv mod neg eq ne lt le gt ge".split()
        for f in [getattr(operator, name)]
    },
    **{
        getattr(operator, f"i{name}"): getattr(operator, name)
        for name in "add sub mul floordiv mod".split()
    },
    **dict.fromkeys([int, operator.index, operator.pos, math.floor, math.ceil], lambda n: n),
    **dict.fromkeys([bool, operator.truth], lambda n: n != 0),
    operator.not_: lambda n: n == 0,
    min: lambda *numbers: reduce(torch.sym_min, numbers),
    max: lambda *numbers: reduce(torch.sym_max, numbers),
    type: lambda n: int,
}
_DIVISIONS = (operator.floordiv, operator.ifloordiv, operator.mod, operator.imod)
_IN_GRAPH: dict[object, object] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    functions.PowByNatural: operator.pow,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: torch.sym_max,
    functions.Min: torch.sym_min,
}


class OpLog(TorchDispatchMode):
    """Runs ops on fake tensors, and keeps each with its result."""

    def __init__(self, layouts: Layouts) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._layouts = layouts
        self.ops: list[tuple[Any, Any, object, object]] = []
        self._as_made: dict[int, Tensor] = {}  # for tensors that a later op has reshaped in place

    def as_made(self, leaf: object) -> object:
        return (
            self._layouts.like(self._as_made.get(id(leaf), leaf))
            if isinstance(leaf, Tensor)
            else leaf
        )

    def __torch_dispatch__(
        self, func: Any, kinds: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        kind = rule_of(func).kind
        require_sizes(func, args, kwargs, self._layouts)
        if kind == "layout":
            self._as_made.setdefault(id(args[0]), self._layouts.like(args[0]))
        if (
            kind in ("pure", "view")
            and func.namespace == "aten"
            and func is not aten.lift_fresh.default
        ):
            result = self._layouts.recall(func, args, kwargs, is_view=kind == "view")
        else:
            with enable_python_dispatcher():
                result = func(*args, **kwargs)
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            self.ops.append((aten.lift_fresh_copy.default, (_clone(args[0]),), {}, result))
        elif func.namespace != "prim" and (result is None or leaves(result, Tensor)):
            self.ops.append((func, args, kwargs, result))
        return result


def _clone(literal: Tensor) -> Tensor:
    with torch._C._DisableTorchDispatch():
        return literal.clone()


class _Shapes(ShapeEnv):
    def _get_user_frame(self) -> None:
        """To say where a symbol came from, torch would import most of its compiler."""


class SymbolicLowering(StaticLowering):
    """`env` holds the fake tensors that the calls are made on.

    The functionaliser has fakes of its own.
    """

    def __init__(self, segment: Segment, examples: Sequence[object]) -> None:
        self.shapes = _Shapes(
            duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.mode = FakeTensorMode(shape_env=self.shapes, allow_fallback_kernels=False)
        self.mode.cache_enabled = False
        self._slots: dict[int, tuple[Slot, Tensor]] = {}
        self._named: dict[tuple[str, int], SymInt] = {}
        self._nodes: dict[sympy.Expr, fx.Node] = {}
        self._sizes: dict[sympy.Expr, tuple[fx.Node, int]] = {}
        self._printer = PythonPrinter()
        super().__init__(segment, examples, Layouts(self.mode))
        self.prologue.namespace.update(SYMPY_INTERP, math=math, torch=torch)

    # Inputs

    def describe(self, value: Value, given: Number) -> Tensor:
        example = given.example
        if not value.varies:
            return super().describe(value, given).requires_grad_(value.requires_grad)
        dims = value.dims or ("",) * example.dim()
        shape = [self._size(size, name) for size, name in zip(example.shape, dims, strict=True)]
        strides = self._strides(shape, example)
        self._unpack(f"{given.code}.shape", shape)
        self._unpack(f"{given.code}.stride()", strides)
        return self.layouts.empty(shape, strides, example.dtype, example.device).requires_grad_(
            value.requires_grad
        )

    def _size(self, size: int, name: str | None) -> Size:
        if name is None or size < 2:  # broadcasting and contiguity treat 0 and 1 specially
            return size
        if not name or (name, size) not in self._named:
            self._named[name, size] = self._symbol(size, is_size=True)
        return self._named[name, size]

    def _strides(self, shape: list[Size], example: Tensor) -> list[Size]:
        """In terms of the sizes where dimensions follow each other without gaps, and else symbols
        of their own.
        """
        strides: list[Any] = list(example.stride())
        expected: dict[int, object] = {0: 0, 1: 1}
        for dim in sorted(
            range(len(shape)), key=lambda dim: (strides[dim], example.shape[dim] != 1)
        ):
            stride = example.stride(dim)
            if stride not in expected:
                expected[stride] = self._symbol(stride, is_size=True)
            strides[dim] = expected[stride]
            expected.setdefault(stride * example.shape[dim], strides[dim] * shape[dim])
        return strides

    def _symbol(self, example: Any, *, is_size: bool = False) -> Any:
        source = ConstantSource(f"number{len(self.shapes.source_to_var)}")
        if is_size:
            symbol = self.shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
        else:
            symbol = self.shapes.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
        create = (
            self.shapes.create_symintnode
            if type(example) is int
            else self.shapes.create_symfloatnode
        )
        return create(symbol, hint=example)

    def _unpack(self, code: str, numbers: Sequence[object]) -> None:
        """Give the symbols that first appear here their values, and require the other numbers to be
        as they say.
        """
        names = [
            str(n.node._expr) if isinstance(n, SymInt) and n.node._expr.is_Symbol else ""
            for n in numbers
        ]
        fresh = [
            name for name in dict.fromkeys(names) if name and name not in self.prologue.namespace
        ]
        if fresh:
            self.prologue.lines.append(f"numbers = {code}")
            code = "numbers"
        for name in fresh:
            self.prologue.namespace[name] = None
            self.prologue.lines.append(f"{name} = numbers[{names.index(name)}]")
            self.prologue.require(f"{name} > 1")
        self.prologue.lines.append(
            f"if {code} != ({''.join(f'{self.code_of(n)}, ' for n in numbers)}): return None"
        )

    def code_of(self, number: object) -> str:
        return (
            f"({self._printer.doprint(number.node._expr)})"
            if isinstance(number, _SYMBOLIC)
            else repr(number)
        )

    def admit(self, slot: Slot) -> Tensor:
        val = slot.node.meta["val"]
        for dim, size in enumerate(val.shape):
            if isinstance(size, SymInt):
                self._sizes.setdefault(size.node._expr, (slot.node, dim))
        # Matmul picks its route by this.
        fake = self.layouts.like(val).requires_grad_(val.requires_grad)
        val.requires_grad_(False)
        self._slots[id(fake)] = slot, fake
        return fake

    def slot_of(self, value: Value) -> Slot:
        return self.slot(self.look_up(value))

    def slot(self, fake: Tensor) -> Slot:
        return self._slots[id(fake)][0]

    # Numbers

    def _number(self, result: object) -> Any:
        if not isinstance(result, _SYMBOLIC):
            return result
        if not result.node.expr.free_symbols:
            return hint_of(result)
        return Number(hint_of(result), self.code_of(result), result)

    def _as_symbolic(self, leaf: object) -> object:
        """What a call gets for a number.

        One that is no expression of the sizes gets a symbol of its own.
        """
        if type(leaf) is not Number:
            return leaf
        if isinstance(leaf.example, torch.Generator):
            return leaf.example
        if type(leaf.example) not in (int, float) or not math.isfinite(leaf.example):
            self.pin(leaf)
            return leaf.example
        if leaf.symbolic is None:
            self.prologue.pin_type(leaf)
            leaf.symbolic = self._symbol(leaf.example)
            self.prologue.lines.append(f"{leaf.symbolic.node._expr} = {leaf.code}")
        return leaf.symbolic

    def pin(self, number: Number) -> None:
        if isinstance(number.symbolic, SymBool):
            bool(number.symbolic)
        elif isinstance(number.symbolic, SymInt):
            int(number.symbolic)
        else:
            super().pin(number)

    def compute(self, call: Node) -> None:
        args, kwargs = map_tree(self.look_up, (call.args, call.kwargs))
        if leaves((args, kwargs), Tensor):
            with self.mode:
                result = call.target(*map_tree(self._as_symbolic, args), **kwargs)
            self._bind_answer(call.result, map_tree(self._number, result))
        elif (
            call.target in _ON_INTS
            and not kwargs
            and args
            and all(type(example_of(arg)) is int for arg in args)
        ):
            symbols = [self._as_symbolic(arg) for arg in args]
            if call.target in _DIVISIONS and not symbols[1] != 0:
                raise ZeroDivisionError
            self.env[call.result] = self._number(_ON_INTS[call.target](*symbols))
        else:
            super().compute(call)

    def _bind_answer(self, template: object, answer: object) -> None:
        # All strides at once.
        if type(template) is Value and isinstance(answer, tuple) and leaves(answer, Number):
            answer = Number(map_tree(example_of, answer), self.prologue.code(answer))
        self.bind(template, answer)

    def operand(self, number: object) -> fx.Node | Any:
        if not isinstance(number, _SYMBOLIC):
            return super().operand(number)
        if isinstance(number, SymBool):
            return bool(number)
        return self._expression(number.node.expr, number)

    def _expression(self, expr: sympy.Expr, val: object = None) -> object:
        """A node that computes `expr` from the sizes of inputs where it can, and else a
        placeholder.
        """
        if expr.is_Integer or expr.is_Float:
            return int(expr) if expr.is_Integer else float(expr)
        if expr not in self._nodes:
            val = self.shapes.create_symintnode(expr, hint=None) if val is None else val
            if expr in self._sizes:
                node = self.functionaliser.node(aten.sym_size.int, self._sizes[expr], {}, val)
            elif (
                type(expr) in _IN_GRAPH
                and isinstance(val, SymInt)
                and all(part.is_integer for part in expr.args)
            ):
                *rest, last = expr.args
                parts = (
                    self._expression(expr.func(*rest) if len(rest) > 1 else rest[0]),
                    self._expression(last),
                )
                node = self.functionaliser.node(_IN_GRAPH[type(expr)], parts, {}, val)
            else:
                node = super().operand(
                    Number(hint_of(val), f"({self._printer.doprint(expr)})", val)
                )
            self._nodes[expr] = node
        return self._nodes[expr]

    def finish(self) -> None:
        asserts = [
            check for checks in self.shapes.deferred_runtime_asserts.values() for check in checks
        ]
        for condition in [guard.expr for guard in self.shapes.guards] + [
            check.expr for check in asserts
        ]:
            self.prologue.require(self._printer.doprint(condition))

    # Tensors

    def lower_ops(self, call: Node) -> None:
        args, kwargs = map_tree(self.look_up, (call.args, call.kwargs))
        numbers = leaves((args, kwargs), Number)
        for number in numbers:
            if type(number.example) is int:
                self._require_int64(number)
        # Floats that a pointwise call only passes on stay out of torch's sight: some of its ops
        # would pin them.
        is_plain = any(
            type(number.example) is float and number.symbolic is None for number in numbers
        )
        placed = (
            scalars.with_numbers(call)
            if is_plain
            and call.inner
            and self.may_hide_numbers(call)
            and scalars.is_pointwise(call)
            else None
        )
        trace, result = self._trace(
            call, *map_tree(example_of if placed else self._as_symbolic, (args, kwargs))
        )
        if placed and [op[0] for op in trace.ops] != [op[0] for op in placed]:
            raise LoweringError(f"{call.name} does more with a number than pass it on")
        generators = [number for number in numbers if isinstance(number.example, torch.Generator)]
        self.add_ops(trace, generators, placed)
        self._check_identities(call, result)
        self.bind(call.result, result)

    def may_hide_numbers(self, call: Node) -> bool:
        return True

    def add_ops(
        self,
        log: OpLog,
        generators: Sequence[Number] = (),
        placed: list[scalars.Call] | None = None,
    ) -> None:
        for i, (op, *operands, outcome) in enumerate(log.ops):
            operands = map_tree(lambda leaf: self._as_operand(leaf, generators), operands)
            args, kwargs = self._place(operands, placed[i][1:]) if placed else operands
            self._add(op, args, kwargs, outcome, log)

    @contextmanager
    def logging_ops(
        self, dispatcher: Callable[[], AbstractContextManager[object]]
    ) -> Iterator[OpLog]:
        with WarningTrap(_refuse_warning), self.mode, dispatcher(), OpLog(self.layouts) as log:
            yield log

    def _require_int64(self, number: Number) -> None:
        """Some of torch's bindings refuse a larger int that their ops would take, as in
        `x[i] = 2**63`.
        """
        if not _INT64.min <= number.example <= _INT64.max:
            raise LoweringError("a number does not fit an int64")
        is_size = isinstance(number.symbolic, SymInt) and number.symbolic.node._expr in self._sizes
        if not is_size:
            self.prologue.require(f"{_INT64.min} <= {number.code} <= {_INT64.max}")

    def _check_identities(self, call: Node, result: object) -> None:
        """A call that handed its input back may make a new tensor at these sizes, and `env` has one
        place for both.
        """
        if may_stop_aliasing(call):
            for value, fake in zip(leaves(call.result, Value), leaves(result, Tensor)):
                if value.same and self.env.get(value.same, fake) is not fake:
                    raise CheckFailedError(
                        f"{call.name} returned its input when recorded, and now makes a new tensor"
                    )

    def _trace(
        self, call: Node, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[OpLog, object]:
        """The C++ of composite ops is what eager runs, so it comes first.

        Some of it cannot take symbols.
        """
        would_pin = any("upsample" in op.name for op in call.inner)
        for dispatcher in (nullcontext, enable_python_dispatcher)[would_pin:]:
            autocast = switched(Mode(), Mode(autocast=call.mode.autocast))
            with autocast, self.logging_ops(dispatcher) as trace:
                try:
                    return trace, call.target(*args, **kwargs)
                except RuntimeError:
                    if dispatcher is not nullcontext or any(
                        rule_of(op[0]).kind == "layout" for op in trace.ops
                    ):
                        raise
        raise AssertionError("unreachable")

    def _as_operand(self, leaf: object, generators: Sequence[Number]) -> object:
        if isinstance(leaf, FakeTensor):
            return self._slots[id(leaf)][0]
        return generators[0] if generators and isinstance(leaf, torch.Generator) else leaf

    def _place(self, traced: Any, placed: Any) -> Any:
        """`traced`, with the numbers that `placed` has."""
        if type(placed) is Value:
            return traced if placed.is_tensor else self.look_up(placed)
        if isinstance(placed, dict):
            return traced | {
                key: self._place(traced.get(key), item) for key, item in placed.items()
            }
        if isinstance(placed, (tuple, list)):
            return type(placed)(
                self._place(*pair) for pair in zip([*traced, *[None] * len(placed)], placed)
            )
        return placed

    def _add(
        self, op: Op, args: Sequence[object], kwargs: dict[str, object], result: Any, trace: OpLog
    ) -> None:
        if rule_of(op).kind == "self" and facts_of(op).may_draw and not result.is_contiguous():
            raise LoweringError(f"{op} draws into a tensor that is not contiguous")
        if rule_of(op).kind == "view" and self._slots.get(id(result), [None])[0] is args[0]:
            return
        slots = self.functionaliser.add(
            op, tuple(args), kwargs, lambda: map_tree(trace.as_made, result)
        )
        for fake, slot in zip(result if isinstance(result, (tuple, list)) else [result], slots):
            if isinstance(fake, Tensor):
                self._slots[id(fake)] = slot, fake


def _refuse_warning(text: str, category: type[Warning], module: str) -> None:
    """A plan would not give it. Other categories are about torch's own use of torch."""
    if category is UserWarning:
        raise LoweringError(f"at these sizes torch warns: {text:.80}")


def hint_of(number: Any) -> object:
    return number.node.pytype(number.node.hint) if isinstance(number, _SYMBOLIC) else number
