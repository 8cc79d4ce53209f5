"""Guards on a Python function that the program calls: its code, defaults, globals, builtins and
cells.
"""

from __future__ import annotations

import builtins
import operator
from types import FunctionType

from graphtap import _C
from graphtap.graph.trees import map_tree
from graphtap.monitor.state.builder import RecordingBuilder
from graphtap.monitor.state.containers import Containers

_FUNCTION = object()


def guard_function(
    builder: RecordingBuilder, containers: Containers, function: FunctionType
) -> None:
    own_builtins = operator.attrgetter("__builtins__")(function)
    if own_builtins is not vars(builtins):  # those that all others share are guarded name by name
        builder.track_by_identity(own_builtins, "__builtins__")
        containers.whole(own_builtins)
    tracked = builder.find(function)
    if tracked is None or _FUNCTION in tracked.known:
        return
    tracked.known.add(_FUNCTION)
    code, name, operand = function.__code__, function.__qualname__, tracked.operand
    builder.guard(_C.function_code, (operand,), code, f"{name}.__code__")
    if code.co_argcount:
        builder.load(
            _C.function_defaults,
            (operand,),
            function.__defaults__,
            f"{name}.__defaults__",
            tracked.parts_by_identity,
        )
    if code.co_kwonlyargcount:
        builder.load(
            _C.function_kwdefaults,
            (operand,),
            function.__kwdefaults__,
            f"{name}.__kwdefaults__",
            tracked.parts_by_identity,
        )
        if function.__kwdefaults__:
            containers.whole(function.__kwdefaults__)
            # The frame has taken them already, untagged.
            map_tree(builder.numbers.specialise, function.__kwdefaults__)
    for field in () if tracked.is_by_identity else ("__globals__", "__builtins__"):
        builder.guard(getattr, (operand, field), getattr(function, field), f"{name}.{field}")
    builder.track_by_identity(function.__globals__, "globals()")
    containers.item(function.__globals__, "__builtins__")  # the functions that it makes get these
    cells = (
        builder.guard(getattr, (operand, "__closure__"))
        if function.__closure__ and not tracked.is_by_identity
        else None
    )
    for index, (variable, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
        if cells:
            builder.load(operator.getitem, (cells, index), cell, variable, False)
        else:
            builder.track_by_identity(cell, variable)
