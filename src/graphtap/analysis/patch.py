"""A model with some of its intermediate values changed, by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from graphtap.analysis.intervention.modules import Patched
from graphtap.analysis.intervention.patches import Patches
from graphtap.graph.signatures import require_program
from graphtap.monitor.callees import Wrapper


def patch(model: Callable[..., object], patches: Mapping[str, Callable[[Any], object]]) -> Any:
    """A module that runs `model` with `patches[name](result)` in place of the result of each named
    node or submodule.

    A function that returns None leaves the result in place, as a forward hook does. The module has
    the model's parameters, attributes and methods, such as `generate`. The model is not changed.
    """
    require_program(model)
    if not isinstance(patches, Mapping):
        raise TypeError(
            f"expected a dict from names to functions, not {type(patches).__name__}. "
            "Write patch(model, {name: function})."
        )
    for name, function in patches.items():
        if not isinstance(name, str):
            raise TypeError(f"expected the name of a node or submodule, not {name!r:.60}")
        if not callable(function):
            raise TypeError(
                f"the patch of {name!r} is a {type(function).__name__}, not a function. "
                "To put a value in its place, write lambda _: value."
            )
    while isinstance(model, Wrapper):  # a replay of the model alone would skip the patches
        model = model.__wrapped__
    earlier = Patches({})
    if isinstance(model, Patched):
        model, earlier = model._model, model._patches
    return Patched(model, earlier.followed_by(patches))
