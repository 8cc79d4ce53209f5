"""numpy's error state and print options, which decide whether its functions warn or raise, and what
text they make.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphtap.graph import Node
from graphtap.monitor.state.builder import RecordingBuilder

_Settings = tuple[tuple[tuple[str, object], ...], tuple[tuple[str, object], ...]]


class NumpySettings:
    def __init__(self, builder: RecordingBuilder) -> None:
        self._builder = builder
        self._at_start = _current()
        self._is_guarded = False

    def guard(self) -> None:
        """The program uses numpy."""
        if self._is_guarded or not self._builder.strict:
            return
        self._is_guarded = True
        self._builder.guard(_current, (), self._at_start, "numpy's error state or print options")
        self._builder.at_end.append(self._verify)

    def apply_to(self, node: Node) -> None:
        """What numpy computes inside `np.errstate` or `np.printoptions` is computed again under the
        same.
        """
        if (
            self._is_guarded
            and node.kind == "op"
            and not node.inner
            and (now := _current()) != self._at_start
        ):
            self._refuse_callbacks(now)
            if any(
                isinstance(value.sample, np.ndarray | np.generic)
                for value in (*node.inputs, *node.outputs)
            ):
                node.target, node.marks = partial(_under, now, node.target), node.marks | {"opaque"}

    def _verify(self) -> None:
        self._refuse_callbacks(self._at_start)
        if _current() != self._at_start:
            self._builder.refuse(
                "the program leaves numpy's settings changed", "Switch them with a `with` block."
            )

    def _refuse_callbacks(self, settings: _Settings) -> None:
        if any(mode in ("call", "log", "print") for _, mode in settings[0]):
            self._builder.refuse("numpy is set to call or print something when it meets an error")


def _current() -> _Settings:
    return tuple(np.geterr().items()), tuple(np.get_printoptions().items())


def _under(
    settings: _Settings, function: Callable[..., object], /, *args: object, **kwargs: object
) -> Any:
    errors: dict[str, Any] = dict(settings[0])
    options: dict[str, Any] = dict(settings[1])
    with np.errstate(**errors), np.printoptions(**options):
        return function(*args, **kwargs)
