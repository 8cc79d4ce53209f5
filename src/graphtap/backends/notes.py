"""Lets a backend tell `explain` which calls it does not run in its usual way, and why."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


@contextmanager
def noting_in(notes: list[str]) -> Iterator[None]:
    token = _notes.set(notes)
    try:
        yield
    finally:
        _notes.reset(token)


def notebook() -> Callable[[str], None]:
    """A function that adds a note about the stage that is being compiled. It may be kept."""
    notes = _notes.get()

    def note(text: str) -> None:
        if notes is not None and text not in notes:
            notes.append(text)

    return note
