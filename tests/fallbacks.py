"""graphtap answers a failure of its own with a warning and a fallback, which gives right results.

Tests must fail.
"""

import warnings
from contextlib import contextmanager

from graphtap import GraphtapWarning


@contextmanager
def forbidden():
    """An "error" filter is not enough: such a warning is then shown rather than raised, to spare
    the program.
    """
    shown, show = [], warnings.showwarning

    def note(message, category, *details):
        if issubclass(category, GraphtapWarning):
            shown.append(str(message))
        else:
            show(message, category, *details)

    warnings.showwarning = note
    try:
        yield
    finally:
        warnings.showwarning = show
    assert not shown, f"graphtap fell back: {shown}"
