"""Errors and warnings. Each says where it happened, why, and what to do about it."""

import sys
import warnings


class GraphtapError(Exception):
    """The base of every error that graphtap raises on its own account."""

    def __init__(self, cause: str, *, place: object = None, remedy: str = "") -> None:
        super().__init__(
            (f"{place}: " if place else "") + cause + (f". {remedy}" if remedy else "")
        )
        self.cause, self.place, self.remedy = cause, place, remedy


class GraphtapWarning(UserWarning):
    """Something is slower or less complete than it could be. Results are still right."""


class UnknownNameError(GraphtapError, LookupError):
    """No node or module has that name."""


class CheckFailedError(GraphtapError):
    """A value that the program depended on is not what it was when the graph was recorded."""


class NotReplayableError(GraphtapError):
    """The program does something that cannot be repeated without running it."""


class ExportError(GraphtapError):
    """No file was written, since it could not be made or did not do what the program does."""


def warn_of_fallback(message: str) -> None:
    """Say that graphtap failed and goes on without that part.

    Even under `-W error` the program's call goes on.
    """
    try:
        warnings.warn(message, GraphtapWarning, stacklevel=2)
    except GraphtapWarning as warning:
        caller = sys._getframe(1)
        warnings.showwarning(warning, GraphtapWarning, caller.f_code.co_filename, caller.f_lineno)
