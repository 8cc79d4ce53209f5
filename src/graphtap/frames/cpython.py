"""Every detail of CPython's bytecode that we rely on. csrc/cpython.h is its C++ half."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from graphtap import _C

# What a handler gets first, before the operands.
NUMBER, NAME, GLOBAL_NAME, SLOT, CONSTANT = range(5)


class Event(NamedTuple):
    handler: str
    argument: int = NUMBER
    operands: int = 1
    per_argument: int = 0  # more operands for each unit of the argument, or if it has the bit `flag`
    flag: int = 0
    skips_plain: bool = False  # no event if each operand is None, a bool, or a number or string with no tag


_TRUTH = Event("on_truth", skips_plain=True)
_EVENTS = {
    "LOAD_GLOBAL": Event("on_load_global", GLOBAL_NAME, 0),
    "LOAD_NAME": Event("on_load_name", NAME, 0),
    "STORE_GLOBAL": Event("on_store_global", NAME),
    "DELETE_GLOBAL": Event("on_delete_global", NAME, 0),
    "LOAD_DEREF": Event("on_load_cell", SLOT, 0),
    "STORE_DEREF": Event("on_store_cell", SLOT),
    "DELETE_DEREF": Event("on_delete_cell", SLOT, 0),
    "LOAD_ATTR": Event("on_load_attribute", NAME),
    "LOAD_METHOD": Event("on_load_attribute", NAME),
    "STORE_ATTR": Event("on_store_attribute", NAME, 2),
    "DELETE_ATTR": Event("on_delete_attribute", NAME),
    "IMPORT_NAME": Event("on_import", NAME, 2),
    "IMPORT_FROM": Event("on_load_attribute", NAME),
    "BINARY_SUBSCR": Event("on_load_item", operands=2, skips_plain=True),
    "STORE_SUBSCR": Event("on_store_item", operands=3),
    "DELETE_SUBSCR": Event("on_delete_item", operands=2),
    "CONTAINS_OP": Event("on_contains", operands=2, skips_plain=True),
    "IS_OP": Event("on_identity", operands=2, skips_plain=True),
    "COMPARE_OP": Event("on_compare", operands=2, skips_plain=True),
    "BINARY_OP": Event("on_binary", operands=2, skips_plain=True),
    "UNARY_NEGATIVE": Event("on_negative", skips_plain=True),
    "UNARY_POSITIVE": Event("on_use", skips_plain=True),
    "UNARY_INVERT": Event("on_use", skips_plain=True),
    "UNARY_NOT": _TRUTH,
    "POP_JUMP_FORWARD_IF_TRUE": _TRUTH,
    "POP_JUMP_FORWARD_IF_FALSE": _TRUTH,
    "POP_JUMP_BACKWARD_IF_TRUE": _TRUTH,
    "POP_JUMP_BACKWARD_IF_FALSE": _TRUTH,
    "JUMP_IF_TRUE_OR_POP": _TRUTH,
    "JUMP_IF_FALSE_OR_POP": _TRUTH,
    "GET_ITER": Event("on_iterate"),
    "GET_YIELD_FROM_ITER": Event("on_iterate"),
    "GET_LEN": Event("on_iterate"),
    "UNPACK_SEQUENCE": Event("on_iterate"),
    "UNPACK_EX": Event("on_iterate"),
    "LIST_EXTEND": Event("on_iterate"),
    "DICT_UPDATE": Event("on_iterate"),
    "DICT_MERGE": Event("on_iterate"),
    "SET_UPDATE": Event("on_use"),
    "SET_ADD": Event("on_use", skips_plain=True),
    "BUILD_SET": Event("on_use", operands=0, per_argument=1, skips_plain=True),
    "MATCH_KEYS": Event("on_use", operands=2),
    "MATCH_CLASS": Event("on_match_class", operands=3),
    "BUILD_MAP": Event("on_build_dict", operands=0, per_argument=2, skips_plain=True),
    "MAP_ADD": Event("on_build_dict", operands=2, skips_plain=True),
    "FORMAT_VALUE": Event("on_format", NUMBER, 1, 1, 4, skips_plain=True),
    "BUILD_STRING": Event("on_join", operands=0, per_argument=1, skips_plain=True),
    "BEFORE_WITH": Event("on_with"),
    "KW_NAMES": Event("on_keywords", CONSTANT, 0),
    "CALL": Event("on_call", operands=2, per_argument=1),
    "CALL_FUNCTION_EX": Event("on_call_unpacked", operands=2, per_argument=1, flag=1),
    **dict.fromkeys(
        ["LOAD_BUILD_CLASS", "IMPORT_STAR", "GET_AWAITABLE", "GET_AITER", "BEFORE_ASYNC_WITH"],
        Event("on_unsupported", operands=0),
    ),
}
INSTRUCTIONS = {dis.opmap[name]: event for name, event in _EVENTS.items()}

BINARY_OPERATORS: list[str] = [symbol for _, symbol in dis._nb_ops]  # type: ignore[attr-defined]
COMPARISONS = dis.cmp_op
CONVERSIONS = (None, str, repr, ascii)  # by the low two bits of FORMAT_VALUE's argument


def position(code: CodeType, offset: int) -> tuple[int, tuple[int, int, int] | None]:
    """The line of an instruction and, if known, its last line, first column and last column."""
    line, last, start, end = next(islice(code.co_positions(), max(offset, 0) // 2, None))
    return line or code.co_firstlineno, None if last is None or start is None or end is None else (last, start, end)


@lru_cache(maxsize=1024)
def _handlers(code: CodeType) -> list[Any]:
    return dis._parse_exception_table(code)  # type: ignore[attr-defined,no-any-return]


def open_blocks(frame: FrameType) -> Iterator[Any]:
    """For each block that would see an exception raised now: a `with`'s bound `__exit__`, or None for a `try`."""
    code, offset = frame.f_code, frame.f_lasti
    while entry := next((e for e in _handlers(code) if e.start <= offset < e.end), None):
        first, second = (dis.opname[code.co_code[entry.target + step]] for step in (0, 2))
        if second == "WITH_EXCEPT_START":
            yield _C.peek(frame, entry.depth - 1)
        elif first != "COPY":  # which only tidies up after a handler that raised
            yield None
        offset = entry.target
