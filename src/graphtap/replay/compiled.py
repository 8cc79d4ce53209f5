"""What `compile` returns."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from types import FunctionType, MethodType
from typing import Any, SupportsIndex, TypeVar, cast, overload
from weakref import WeakValueDictionary

from torch import nn
from torch.compiler import is_dynamo_compiling

from graphtap import _C
from graphtap.backends.passes import Pass, as_passes
from graphtap.backends.segments import resolve
from graphtap.frames import watch
from graphtap.graph.signatures import require_program
from graphtap.monitor.callees import Wrapper
from graphtap.replay.inner import InnerFrames
from graphtap.replay.methods import Method, inherited_methods, wrapped
from graphtap.replay.names import library_of
from graphtap.replay.options import Options, is_set
from graphtap.replay.replayer import Replayer
from graphtap.runtime.timesheet import Activity

ProgramT = TypeVar("ProgramT")
_GUARDS = Activity.GUARDS


@dataclass(frozen=True, slots=True)
class State:
    """What a compiled program keeps. It is one attribute, since the others are the user's."""

    replayer: Replayer
    inner: InnerFrames
    is_disabled: bool


class Compiled(Wrapper):
    """Calls `__wrapped__`, or replays it."""

    __slots__ = ()
    _graphtap: State

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if is_dynamo_compiling():  # whoever is recording wants the program itself
            return self.__wrapped__(*args, **kwargs)
        state = self._graphtap
        if state.is_disabled:
            state.replayer.statistics.python_runs += 1
        if state.is_disabled or _C.is_watching():
            return _C.call_with_headroom(_C.call_at_eager_depth, self.__wrapped__, args, kwargs)
        return state.inner.timesheet(
            _GUARDS, _C.call_with_headroom, state.replayer.call, self.__wrapped__, args, kwargs
        )

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return _compile(copy.deepcopy(self.__wrapped__, memo), self._graphtap.replayer.options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """Traces are not copied: the copy makes its own."""
        return _restore, (self.__wrapped__, asdict(self._graphtap.replayer.options))


class CompiledFunction(Compiled):
    def __get__(self, instance: object, owner: type | None = None) -> object:
        """It calls no Python, which the monitor would take for the program's."""
        if instance is None or type(self.__wrapped__) is not FunctionType:
            return self
        return MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        found: object = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        # A decorated function is pickled by its name.
        return self.__qualname__ if found is self else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"graphtap.compile({self.__wrapped__!r})"


class CompiledObject(CompiledFunction):
    """An object that holds its models, such as a pipeline. Its attributes are the original's."""

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return found if self._graphtap.is_disabled else wrapped(name, found, self._graphtap.inner)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)


_module_classes: WeakValueDictionary[type, type] = WeakValueDictionary()


class CompiledModule(Compiled, nn.Module):
    """Mixed into the class of a twin: a module with the very `__dict__` of the original, and so its
    changes.
    """

    __slots__ = ("__wrapped__", "_graphtap")

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # for code that makes "another like this one"

    def _replicate_for_data_parallel(self) -> object:
        return self.__wrapped__._replicate_for_data_parallel()

    @property
    def __class__(self) -> type:
        return type(self.__wrapped__)

    @__class__.setter
    def __class__(self, cls: type) -> None:  # as parametrizations do
        self.__wrapped__.__class__ = cls
        vars(object)["__class__"].__set__(self, _twin_class(cls))


def _twin_class(base: type) -> type:
    if (cls := _module_classes.get(base)) is None:
        members: dict[str, object] = {
            name: getattr(base, name) for name in ("__module__", "__doc__", "__qualname__")
        }
        members |= {"__slots__": (), "__signature__": _SignatureOfOriginal()}
        members |= inherited_methods(base)
        cls = _module_classes[base] = type(base)(base.__name__, (CompiledModule, base), members)
    return cls


class _SignatureOfOriginal:
    def __get__(self, instance: Any, owner: type) -> inspect.Signature:
        return inspect.signature(owner.__bases__[1] if instance is None else instance.__wrapped__)


def _compile(program: Any, options: Options) -> object:
    while isinstance(program, Compiled | Method):
        program = program.__wrapped__
    if isinstance(program, nn.Module):
        fast: object = object.__new__(_twin_class(type(program)))
        object.__setattr__(fast, "__dict__", program.__dict__)
    elif _has_methods(program):
        fast = CompiledObject()
    else:
        fast = functools.update_wrapper(CompiledFunction(), program, updated=())
    inner = InnerFrames(options)
    if type(fast) is CompiledObject and _is_a_librarys(program):
        # As with a pipeline, little but its models is the same twice.
        replayer = Replayer(options, run_as_python=inner.run_method)
    else:
        replayer = Replayer(options, run_as_python=inner.run, on_refusal=inner.refused)
    state = State(replayer, inner, is_disabled=is_set("GRAPHTAP_DISABLE"))
    object.__setattr__(fast, "__wrapped__", program)
    object.__setattr__(fast, "_graphtap", state)
    return fast


def _has_methods(program: object) -> bool:
    """Whether it is an instance of a class that is written in Python, with public methods."""
    cls = type(program)
    members = (_C.type_attribute(cls, name) for name in dir(cls) if not name.startswith("_"))
    return not isinstance(program, type) and any(
        inspect.isfunction(member)
        and watch.origin(member.__code__.co_filename) is watch.Origin.USER
        for member in members
    )


def _is_a_librarys(program: object) -> bool:
    call = _C.type_attribute(type(program), "__call__")
    return inspect.isfunction(call) and library_of(call.__code__.co_filename) is not None


def _restore(program: Any, options: dict[str, Any]) -> object:
    return _compile(program, Options(**options))


@overload
def compile(program: ProgramT, /, **options: object) -> ProgramT: ...
@overload
def compile(**options: object) -> Callable[[ProgramT], ProgramT]: ...
def compile(  # type: ignore[misc]
    program: object = None,
    /,
    *,
    backend: object = "native",
    freeze: bool = False,
    dynamic: object = None,
    fullgraph: bool = False,
    level: str = "aten",
    passes: Iterable[Pass] = (),
) -> Any:
    """What behaves as `program` does, and replays it without its Python where it can.

    `program` is a module, a function, a method, or an object that holds modules. Any method of the
    result, such as `generate`, replays the modules that it calls.

    backend: "native", "reference", or a function (GraphModule, example_inputs) -> callable.
    freeze: a promise that weights change only in ways that move their `_version`, so that they can
        be packed.
    dynamic: None leaves open the sizes and numbers that are seen to change; True, those of all
        arguments; False, none. A dict names dimensions by argument: {"x": ["batch", None]}.
    fullgraph: raise NotReplayableError rather than run anything as Python.
    level: "module" keeps leaf modules whole in the graphs that a backend gets.
    passes: functions that edit each ATen GraphModule, in turn, before the backend gets it.
    """
    options = Options(
        resolve(backend, level),
        freeze,
        dynamic,
        fullgraph,
        level,
        is_set("GRAPHTAP_VERIFY"),
        as_passes(passes, backend, level),
    )
    if program is None:
        return cast(Any, functools.partial(_compile, options=options))
    if not _has_methods(program):
        require_program(program)
    return _compile(program, options)
