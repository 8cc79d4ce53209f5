"""Prints schedules as C++ for kernels/loops.h and kernels/vector.h. It decides nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, assert_never

import torch

from graphtap.backends.cpu import schedule as s
from graphtap.compiler.ir.expressions import calls_libm, computed_as
from graphtap.compiler.ir.values import View

# The dtypes that kernels handle, by their names in kernels/vector.h.
TYPE_NAMES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "bool",
}
# How each op of an `Apply` is spelled.
SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "fma": "multiply_add({}, {}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "lt": "to_mask({} < {})",
    "le": "to_mask({} <= {})",
    "eq": "to_mask({} == {})",
    "ne": "to_mask({} != {})",
    "abs": "absolute({})",
    "max": "larger({}, {})",
    "min": "smaller({}, {})",
    "at_least": "at_least({}, {})",
    "at_most": "at_most({}, {})",
    "floor_divide": "floor_divide({}, {}, lanes, bad)",
    "trunc_divide": "trunc_divide({}, {}, lanes, bad)",
    "sqrt": "square_root({})",
    "round": "round_even({})",
    "exp": "on_floats<gt::exp>({})",
    "expm1": "on_floats<gt::expm1>({})",
    "log": "on_floats<gt::log>({})",
    "log1p": "on_floats<gt::log1p>({})",
    "tanh": "on_floats<gt::tanh>({})",
    "erf": "on_floats<gt::erf>({})",
    "sin": "on_floats<gt::sin>({})",
    "cos": "on_floats<gt::cos>({})",
    "where": "select({}, {}, {})",
    "checked": "checked({}, {}, lanes, bad)",
    "round_bfloat16": "round_bfloat16({})",
    "round_float16": "round_float16({})",
}
LANES = {
    s.Lanes.ONE: "1",
    s.Lanes.OF_INT64: "kLanes / 2",
    s.Lanes.OF_FLOAT32: "kLanes",
    s.Lanes.OF_BYTES: "4 * kLanes",
}
REDUCERS = {
    "add": "ReduceAdd",
    "mul": "ReduceMul",
    "max": "ReduceMax",
    "min": "ReduceMin",
    "at_least": "ReduceAtLeast",
    "and": "ReduceAnd",
    "or": "ReduceOr",
}


class _Scope(NamedTuple):
    opening: str
    closing: str = "}"


def function_body(signature: s.Signature, lines: Iterable[str]) -> str:
    """For `int kernel(const int64_t* args, int thread, int threads)`: see toolchain.py."""
    return "\n".join(_indented([*map(_declaration, signature.parameters), *lines]))


def loop(schedule: s.LoopSchedule) -> list[str]:
    lines = [line for sweep in schedule.sweeps for line in _sweep(schedule, sweep)]
    if schedule.vector_axis not in schedule.inner_axes:
        lines = _nested([_vector_scope(schedule, "each_vector")], lines)
    indices = [
        f"const int64_t i{axis} = at.index[{n}];" for n, axis in enumerate(schedule.row_axes)
    ]
    rows = ", ".join(name(schedule.sizes[axis]) for axis in schedule.row_axes)
    length = "1" if schedule.reduces_vector_axis else name(schedule.sizes[schedule.vector_axis])
    share = f"Share<{len(schedule.row_axes)}> at({{{rows}}}, {length}, thread, threads)"
    return [
        f"constexpr int W = {LANES[schedule.lanes]}, lanes = W;",
        *_nested([_Scope(f"for ({share}; at.more(); at.next()) {{")], indices + lines),
    ]


def epilogue(schedule: s.EpilogueSchedule | None) -> str:
    """A functor for gt::Epilogue."""
    if schedule is None:
        return "[](Vec value, int64_t, int64_t, int) { return value; }"
    sweep = schedule.sweep
    actions = _actions(sweep.prologue + sweep.body + sweep.stores)
    lines = ["constexpr int W = kLanes;", *actions, f"return (Vec){name(schedule.result)};"]
    return "\n  ".join(
        _nested([_Scope("[=](Vec value, int64_t i0, int64_t i1, int lanes) {")], lines)
    )


def boolean(value: bool) -> str:
    return "true" if value else "false"


def name(thing: s.Integer | s.VectorValue | s.Accumulator) -> str:
    match thing:
        case s.Register():
            return f"v{thing.number}"
        case s.Parameter():
            return f"a{thing.index}"
        case s.Accumulator():
            return f"r{thing.number}"
        case s.RawResult():
            return "value" if thing.dtype is torch.float32 else "((IVec)value)"
    return str(thing)


def _declaration(parameter: s.Parameter) -> str:
    word = f"args[{parameter.index}]"
    if isinstance(parameter.value, View):
        element = TYPE_NAMES[parameter.value.dtype]
        pointer = f"{element}*" if parameter.is_written else f"const {element}*"
        return f"{pointer} {name(parameter)} = ({pointer}){word};"
    if parameter.is_float:
        return f"const double {name(parameter)} = bits_as<double>({word});"
    return f"const int64_t {name(parameter)} = {word};"


def _sweep(schedule: s.LoopSchedule, sweep: s.Sweep) -> list[str]:
    prologue, body, stores = _actions(sweep.prologue), _actions(sweep.body), _actions(sweep.stores)
    if not body and not stores:
        return prologue
    scopes = [
        _Scope(f"for (int64_t i{axis} = 0; i{axis} < {name(schedule.sizes[axis])}; ++i{axis}) {{")
        for axis in schedule.inner_axes
        if axis != schedule.vector_axis
    ]
    if sweep.is_interleaved:
        scopes.append(_vector_scope(schedule, "each_vector_together"))
        stores = _nested([_Scope("return [=]() GT_LAMBDA {", "};")], stores)
    elif schedule.vector_axis in schedule.inner_axes:
        scopes.append(_vector_scope(schedule, "each_vector"))
    return prologue + _nested(scopes, body + stores)


def _vector_scope(schedule: s.LoopSchedule, function: str) -> _Scope:
    axis = schedule.vector_axis
    span = (
        f"0, {name(schedule.sizes[axis])}" if schedule.reduces_vector_axis else "at.begin, at.end"
    )
    call = f"{function}<W, {boolean(schedule.has_whole_vectors)}>"
    return _Scope(f"{call}({span}, [&](int64_t i{axis}, int lanes) GT_LAMBDA {{", "});")


def _indented(lines: Iterable[str]) -> list[str]:
    return ["  " + line for line in lines]


def _nested(scopes: Sequence[_Scope], lines: list[str]) -> list[str]:
    for scope in reversed(scopes):
        lines = [scope.opening, *_indented(lines), scope.closing]
    return lines


def _actions(actions: Iterable[s.Action]) -> list[str]:
    return [_action(action) for action in actions]


def _action(action: s.Action) -> str:
    match action:
        case s.Define(register, computation):
            value = _computation(computation, register.dtype)
            return f"const {_vector_type(register.dtype)} {name(register)} = {value};"
        case s.Store(address, stored):
            lanes = "1" if address.lane_stride == 0 else "lanes"
            place = f"&{_element(address)}, {name(address.lane_stride)}"
            return f"write<W>({place}, {name(stored)}, {lanes});"
        case s.Reset(accumulator):
            reducer = "Cascade" if accumulator.is_cascade else REDUCERS[accumulator.reduction]
            return f"Accumulator<{reducer}, {_vector_type(accumulator.dtype)}> {name(accumulator)};"
        case s.Accumulate(accumulator, term):
            lanes = "lanes" if accumulator.across_lanes else "W"
            return f"{name(accumulator)}.take({name(term)}, {lanes});"
    assert_never(action)


def _computation(computation: s.Computation, dtype: torch.dtype) -> str:
    """`dtype` is that of the result's elements."""
    scalar = TYPE_NAMES[dtype]
    match computation:
        case s.Apply(op, operands) if calls_libm(op, dtype):
            function = f"[](auto... x) {{ return __builtin_{op}(x...); }}"
            return f"by_lane({function}, {', '.join(map(name, operands))})"
        case s.Apply(op, operands):
            return SPELLINGS[op].format(*map(name, operands))
        case s.Load(address):
            if address.lane_stride == 0:
                return f"broadcast<W>({_element(address)})"
            return f"read<W>(&{_element(address)}, {name(address.lane_stride)}, lanes)"
        case s.Broadcast(number):
            text = _literal(number.value) if isinstance(number, s.Literal) else name(number)
            return f"broadcast<W>(({scalar}){text})"
        case s.Convert(operand, source_dtype):
            return f"convert<{TYPE_NAMES[source_dtype]}, {scalar}>({name(operand)})"
        case s.Total(accumulator):
            method = "across_lanes" if accumulator.across_lanes else "by_lane"
            return f"{name(accumulator)}.{method}()"
        case s.LoadAsFloat(address):
            return f"broadcast<W>((float){_element(address)})"
        case s.Positions(address):
            start = f"{name(address.base)} + {_offset(address)}"
            return f"count_from<W, {scalar}>({start}, {name(address.lane_stride)})"
        case s.Gather(table, indices):
            function = "read_each" if computation.is_by_lane else "read_row"
            place = f"[&](int lane) {{ return {' + '.join(map(_located, indices))}; }}"
            return f"{function}<W>(&{_element(table)}, {name(table.lane_stride)}, lanes, {place})"
    assert_never(computation)


def _located(index: s.CheckedIndex) -> str:
    pointer = f"&{_element(index.address)} + lane * {name(index.address.lane_stride)}"
    return f"locate({pointer}, {name(index.stride)}, {name(index.size)}, {name(index.lowest)}, bad)"


def _element(address: s.Address) -> str:
    return f"{name(address.base)}[{_offset(address)}]"


def _offset(address: s.Address) -> str:
    moving = ((axis, stride) for axis, stride in enumerate(address.strides) if stride != 0)
    terms = (f"i{axis}" if stride == 1 else f"i{axis} * {name(stride)}" for axis, stride in moving)
    return " + ".join(terms) or "0"


def _vector_type(dtype: torch.dtype) -> str:
    return "Mask<W>" if dtype is torch.bool else f"Vector<{TYPE_NAMES[computed_as(dtype)]}, W>"


def _literal(value: float) -> str:
    if not isinstance(value, float):
        return "INT64_MIN" if value == -(2**63) else f"int64_t({int(value)})"
    if math.isnan(value):
        return '__builtin_nan("")'
    if math.isinf(value):
        return "__builtin_inf()" if value > 0 else "-__builtin_inf()"
    return repr(value)
