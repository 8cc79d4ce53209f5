"""The modules that `patch` and `extract` return.

The monitor watches this file as it does a library's code, and so guards all that is read here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, SupportsIndex

from torch import nn

from graphtap.analysis.intervention.methods import patched_method
from graphtap.analysis.intervention.patches import Patches
from graphtap.analysis.intervention.run import intervene

_Program = Callable[..., object]
_REGISTRIES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_NO_PATCHES = Patches({})


class Patched(nn.Module):
    """It shares the model's submodules and parameters, so they have the same names in both.

    Any other attribute is the model's too. With a `part`, it stands for one call that a method of
    the model makes.
    """

    _model: Any
    _patches: Patches
    _parts: dict[_Program, Patched]

    def __init__(self, model: _Program, patches: Patches, part: _Program | None = None) -> None:
        super().__init__()

        def forward(*args: object, **kwargs: object) -> Any:
            return intervene(model, part, patches, None, args, kwargs)

        own = vars(self)
        own.update(_model=model, _patches=patches, _parts={}, forward=forward)
        if isinstance(model, nn.Module):
            own.update({name: vars(model)[name] for name in _REGISTRIES})
            del own["training"]
        if part is None:  # for the names of the arguments
            functools.update_wrapper(forward, getattr(model, "forward", model), updated=())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(name)
        model = self._model
        found = getattr(model, name)
        if not isinstance(model, nn.Module):
            is_method = type(found) is MethodType and found.__self__ is model
            return Patched(found, self._patches) if is_method else found
        if _is_method_of(model, found):
            return patched_method(found, model, self, self._patches, self._part)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or not isinstance(self._model, nn.Module):
            super().__setattr__(name, value)
        else:
            setattr(self._model, name, value)

    def _part(self, program: _Program) -> Patched:
        """The same module each time, so that its traces are found again."""
        if program not in self._parts:
            self._parts[program] = Patched(self._model, self._patches, program)
        return self._parts[program]

    # A model may override these, or have hooks on them.

    def train(self, mode: bool = True) -> Patched:
        self._owner().train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Patched:
        self._owner()._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._owner().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._owner().load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._owner()._load_from_state_dict(*args, **kwargs)

    def _owner(self) -> Any:
        """Of the parameters and the training flag."""
        return self._model if isinstance(self._model, nn.Module) else super()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return Patched, (self._model, self._patches)


def _is_method_of(model: nn.Module, thing: object) -> bool:
    """It may be a submodule's, which a wrapper hands on, or be bound with `partial`."""
    if type(thing) is MethodType:
        bound = [thing.__self__]
    elif type(thing) is functools.partial:
        bound = [getattr(thing.func, "__self__", None), *thing.args, *thing.keywords.values()]
    else:
        return False
    return any(module is each for module in model.modules() for each in bound)


class Extractor(nn.Module):
    def __init__(self, model: _Program, keys: dict[str, str]) -> None:
        super().__init__()
        self.model, self._keys = model, keys
        self.training = getattr(model, "training", True)

    def forward(self, /, *args: object, **kwargs: object) -> dict[str, Any]:
        model, patches = self.model, _NO_PATCHES
        if isinstance(model, Patched):  # so that a value is kept once it has been patched
            model, patches = model._model, model._patches
        values = intervene(model, None, patches, tuple(self._keys), args, kwargs)
        return dict(zip(self._keys.values(), values))
