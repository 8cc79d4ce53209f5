"""Lowerings that the owner of an autograd.Function or an extension function writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from graphtap.graph import Node

Lowering = Callable[..., object] | Literal["custom"]

_HOOKS: dict[object, dict[str, Lowering]] = {}


def register_export(
    target: object,
    *,
    torch: Callable[..., object] | None = None,
    onnx: Lowering | None = None,
    coreml: Lowering | None = None,
) -> None:
    """Say how calls of an autograd.Function or an extension function are exported.

    This replaces what was said before.

    Each lowering gets the call's arguments by name. `torch` is written in torch and serves every
    format; `onnx` is written with an onnxscript opset, and `coreml` with MIL's builder. "custom"
    makes the call one custom op or layer, with its scalars as attributes.
    """
    if not callable(target):
        raise TypeError(
            f"expected an autograd.Function or an extension function, not {type(target).__name__}"
        )
    given = {
        name: hook
        for name, hook in {"torch": torch, "onnx": onnx, "coreml": coreml}.items()
        if hook is not None
    }
    for name, hook in given.items():
        if not callable(hook) and (name, hook) not in (("onnx", "custom"), ("coreml", "custom")):
            raise TypeError(
                f"{name}= takes a "
                f"function{'' if name == 'torch' else ' or ' + repr('custom')}, "
                f"not {hook!r}"
            )
    _HOOKS[target] = given


def hook_of(node: Node, format: str) -> tuple[str, Lowering] | None:
    """The lowering for a call, and the language that it is written in."""
    if node.kind not in ("function", "extension"):
        return None
    hooks = _HOOKS.get(node.target) or _HOOKS.get(getattr(node.target, "overloadpacket", None), {})
    return next(
        ((language, hooks[language]) for language in (format, "torch") if language in hooks), None
    )
