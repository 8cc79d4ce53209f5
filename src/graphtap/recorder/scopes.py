"""Where the program is: in which module and function, on which line, and what things there are
called.
"""

from __future__ import annotations

import copy
import inspect
from collections import Counter
from types import CodeType
from typing import Any

from torch import Tensor, nn

from graphtap import _C
from graphtap.frames import cpython
from graphtap.graph import Scope, Source
from graphtap.graph.ir import Phase
from graphtap.graph.subclasses import inner_tensors, is_subclass


class Scopes:
    def __init__(self) -> None:
        self.current: Scope | None = None
        self.phase: Phase = "forward"
        self.prefix = ""  # of the names of nodes here
        # By id. Each entry holds its object, so that the id stays its own.
        self._paths: dict[int, tuple[nn.Module, str]] = {}
        self._state: dict[int, tuple[Tensor, str]] = {}
        self._sources: dict[tuple[int, int], Source] = {}
        self._taken: set[str] = set()
        self._reserved: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._roots: Counter[str] = Counter()

    def add_root(self, root: nn.Module) -> None:
        """The first model's paths are its own.

        Any other's begin with its class: `L1Loss`, `Critic.head`. A twin of a module, which
        shares its submodules, has that module's path.
        """
        for module, path in self._paths.values():
            if module._modules is root._modules:
                self._paths[id(root)] = root, path
                return
        label = type(root).__name__ if self._paths else ""
        self._roots[label] += 1
        label += f"_{self._roots[label] - 1}" if self._roots[label] > 1 else ""
        for path, module in nn.Module.named_modules(root, prefix=label):
            if id(module) not in self._paths:
                self._paths[id(module)] = module, path
                self._reserved.add(path)
                for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                    if tensor is not None:
                        self.add_state(tensor, f"{path}.{name}" if path else name)

    def fork(self) -> Scopes:
        """A copy that goes on to give the names that this one would."""
        other = copy.copy(self)
        other._taken, other._counts = self._taken.copy(), self._counts.copy()
        return other

    def modules(self) -> dict[str, nn.Module]:
        """By their paths."""
        return {path: module for module, path in self._paths.values()}

    def is_taken(self, name: str) -> bool:
        return name in self._taken

    def named_state(self) -> list[tuple[Tensor, str]]:
        return list(self._state.values())

    def add_state(self, tensor: Tensor, name: str) -> None:
        self._state.setdefault(id(tensor), (tensor, name))
        if is_subclass(tensor):
            for path, inner in inner_tensors(tensor, name):
                self._state.setdefault(id(inner), (inner, path))

    @staticmethod
    def is_whole(module: nn.Module) -> bool:
        """False while it is still being constructed."""
        return bool(vars(module).get("_modules"))

    def path_of(self, module: nn.Module) -> str:
        if id(module) not in self._paths:
            self.add_root(module)
        return self._paths[id(module)][1]

    def state_name(self, tensor: Tensor) -> str | None:
        """The path of a module's parameter or buffer."""
        return self._state[id(tensor)][1] if id(tensor) in self._state else None

    def name_node(self, short: str) -> str:
        """Numbered within its module, so that an op added elsewhere renames nothing here."""
        return self.unique(self.prefix + short, avoid=self._reserved)

    def unique(self, stem: str, avoid: Any = ()) -> str:
        name = stem
        while name in self._taken or name in avoid:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def source(self) -> Source | None:
        """The innermost line of the user's own that is running."""
        position = _C.user_position()
        if position is None:
            return None
        code, offset = position
        source = self._sources.get((id(code), offset))  # the watcher keeps the code alive
        if source is None:
            source = self._sources[id(code), offset] = Source(
                code.co_filename, *cpython.position(code, offset)
            )
        return source


def is_scope(code: CodeType) -> bool:
    """Whether a reader would want a function's ops grouped. A module stands for its `forward`."""
    is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & inspect.CO_GENERATOR
    return (
        bool(is_function) and code.co_name != "forward" and not code.co_name.startswith(("<", "__"))
    )
