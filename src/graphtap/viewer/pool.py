"""Most of a large graph repeats, so the page stores each distinct thing once."""

from collections.abc import Hashable
from typing import TypeVar

_Thing = TypeVar("_Thing", bound=Hashable)


class Pool(dict[_Thing, int]):
    """Numbers what it is asked for, from 0."""

    def __missing__(self, thing: _Thing) -> int:
        self[thing] = len(self)
        return self[thing]
