"""The arguments of `compile`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Options:
    backend: Any = "native"
    freeze: bool = False
    dynamic: object = None
    fullgraph: bool = False
    level: str = "aten"
    verify: bool = False
