"""The parts of a JSON document, each checked as it is taken."""

from collections.abc import Callable, Sequence
from typing import Any

from graphtap.serialize import MalformedError

_REQUIRED: object = object()
_LARGEST = 1 << 63


class Row:
    """A JSON object whose keys are taken one by one.

    None may be left, so that a misspelt one is not passed over.
    """

    def __init__(self, item: object) -> None:
        self.left = dict(checked(item, dict, "it"))

    def take(self, key: str, kind: type | None, default: object = _REQUIRED) -> Any:
        if key not in self.left and default is _REQUIRED:
            raise MalformedError(f"{key!r} is missing")
        item = self.left.pop(key, default)
        return item if item is default or kind is None else checked(item, kind, repr(key))

    def choose(self, key: str, choices: Sequence[str], default: object = _REQUIRED) -> Any:
        return one_of(self.take(key, str, default), choices)

    def each(self, key: str, convert: Callable[[object], object]) -> tuple[Any, ...]:
        return tuple(map(convert, self.take(key, list, ())))

    def close(self) -> None:
        if self.left:
            raise MalformedError(f"the format has no key {next(iter(self.left))!r:.40} here")


def checked(item: object, kind: Any, what: str) -> Any:
    """The item, if it has that JSON type."""
    if type(item) is not kind:
        raise MalformedError(f"{what} should be of type {kind.__name__}, but is {item!r:.40}")
    return item


def one_of(item: object, choices: Sequence[str]) -> Any:
    if item not in choices:
        raise MalformedError(f"{item!r:.40} is none of {', '.join(choices)}")
    return item


def at(table: Sequence[object], position: object, what: str) -> Any:
    if type(position) is not int or not 0 <= position < len(table):
        raise MalformedError(f"there is no {what} {position!r:.40} to refer to")
    return table[position]


def maybe(table: Sequence[object], position: object, what: str) -> Any:
    return None if position is None else at(table, position, what)


def count(item: object) -> int:
    if type(item) is not int or not 0 <= item < _LARGEST:
        raise MalformedError(f"{item!r:.40} is not a count")
    return item


def string(item: object) -> str:
    return checked(item, str, "a name")  # type: ignore[no-any-return]
