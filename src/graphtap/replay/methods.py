"""The methods of a compiled object. Each runs as Python, and the modules under it replay."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from types import FunctionType, MethodType
from typing import Any, cast

from torch import nn
from torch.compiler import is_dynamo_compiling

from graphtap import _C
from graphtap.monitor.callees import Wrapper
from graphtap.monitor.state.attributes import Inherited
from graphtap.replay.inner import InnerFrames


class Method(Wrapper):
    """Stands for a bound method."""

    def __init__(self, method: Callable[..., object], inner: InnerFrames) -> None:
        self.__wrapped__, self._inner = method, inner

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return call_method(self._inner, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, Method) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def call_method(
    inner: InnerFrames,
    method: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    if is_dynamo_compiling() or _C.is_watching():
        return method(*args, **kwargs)
    result = inner.run_method(method, args, kwargs)
    if inspect.isgenerator(result) and inspect.isgeneratorfunction(method):
        return _resumed_under_hook(inner, method, result)
    return result


def _resumed_under_hook(
    inner: InnerFrames, method: Callable[..., object], generator: Generator[object, Any, object]
) -> Generator[object, object, object]:
    resume: Callable[[Any], object] = generator.send
    given: object = None
    while True:
        try:
            item = inner.run_method(resume, (given,), {}, known_as=method)
        except StopIteration as end:
            return end.value
        try:
            resume, given = generator.send, (yield item)
        except GeneratorExit:
            generator.close()
            raise
        except BaseException as error:
            resume, given = generator.throw, error


def wrapped(name: str, found: object, inner: InnerFrames) -> object:
    """What a compiled object gives for an attribute of the original."""
    is_method = isinstance(found, MethodType) and _may_call_models(name, found.__func__)
    if not is_method or inner.is_running_a_method() or _C.is_watching() or is_dynamo_compiling():
        return found
    return Method(cast(MethodType, found), inner)


def _may_call_models(name: str, function: object) -> bool:
    """nn.Module's own methods do not, and a private one is called by the others."""
    is_modules = hasattr(nn.Module, name) and name != "forward"
    return isinstance(function, FunctionType) and not is_modules and not name.startswith("_")


class InheritedMethod(Inherited):
    """In the class of a compiled module. It asks `base` each time, which may have been patched."""

    def __init__(self, base: type, name: str) -> None:
        self.base, self._name = base, name

    def __get__(self, twin: Any, owner: type | None = None) -> object:
        if twin is None:
            return getattr(self.base, self._name)
        found = _C.type_attribute(self.base, self._name)
        if found is _C.MISSING:
            raise AttributeError(self._name)
        if (bind := getattr(type(found), "__get__", None)) is None:
            return found
        state = twin._graphtap
        if _C.is_watching() or state.is_disabled:
            return bind(found, twin, owner)
        if self._name == "__getattr__":  # as an adapter hands on its model's methods
            return lambda name: wrapped(name, bind(found, twin, owner)(name), state.inner)
        if self._name == "forward" and not is_dynamo_compiling():
            return Forward(bind(found, twin.__wrapped__, self.base), state.inner)
        return wrapped(self._name, bind(found, twin, owner), state.inner)


class Forward(Method):
    """`compiled.forward(x)` is a call of the program, without its hooks."""

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if is_dynamo_compiling() or _C.is_watching():
            return self.__wrapped__(*args, **kwargs)
        return self._inner.run_forward(self.__wrapped__, args, kwargs)


def inherited_methods(base: type) -> dict[str, InheritedMethod]:
    names = [name for name in dir(base) if _may_call_models(name, _C.type_attribute(base, name))]
    if _C.type_attribute(base, "__getattr__") is not nn.Module.__getattr__:
        names.append("__getattr__")
    return {name: InheritedMethod(base, name) for name in names}
