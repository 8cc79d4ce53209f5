"""Guards on a Python function that the program calls: its code, defaults, globals, builtins and cells."""

from __future__ import annotations

import builtins
import operator
from types import FunctionType

from graphtap import _C
from graphtap.graph.trees import map_tree
from graphtap.monitor.containers import Containers
from graphtap.monitor.world import World

_FUNCTION = object()


def guard_function(world: World, containers: Containers, function: FunctionType) -> None:
    own_builtins = function.__builtins__  # type: ignore[attr-defined]
    if own_builtins is not vars(builtins):  # those that all others share are guarded name by name
        world.pin(own_builtins, "__builtins__")
        containers.whole(own_builtins)
    old = world.find(function)
    if old is None or _FUNCTION in old.known:
        return
    old.known.add(_FUNCTION)
    code, name, operand = function.__code__, function.__qualname__, old.operand
    world.guard(_C.function_code, (operand,), code, f"{name}.__code__")
    if code.co_argcount:
        world.load(_C.function_defaults, (operand,), function.__defaults__, f"{name}.__defaults__", old.pins)
    if code.co_kwonlyargcount:
        world.load(_C.function_kwdefaults, (operand,), function.__kwdefaults__, f"{name}.__kwdefaults__", old.pins)
        if function.__kwdefaults__:
            containers.whole(function.__kwdefaults__)
            map_tree(world.numbers.pin, function.__kwdefaults__)  # the frame has taken them already, untagged
    for field in () if old.is_pinned else ("__globals__", "__builtins__"):
        world.guard(getattr, (operand, field), getattr(function, field), f"{name}.{field}")
    world.pin(function.__globals__, "globals()")
    containers.item(function.__globals__, "__builtins__")  # the functions that it makes get these
    cells = world.guard(getattr, (operand, "__closure__")) if function.__closure__ and not old.is_pinned else None
    for index, (variable, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
        if cells:
            world.load(operator.getitem, (cells, index), cell, variable, False)
        else:
            world.pin(cell, variable)
