"""The names that the user gives a file's inputs and outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from graphtap.errors import ExportError

# New names for the first so many, or by their default names.
Names = Sequence[str] | Mapping[str, str] | None


def renamed(
    inputs: list[str], outputs: list[str], input_names: Names, output_names: Names
) -> tuple[list[str], list[str]]:
    if input_names is None and output_names is None:
        return inputs, outputs
    inputs = _renamed(inputs, input_names, "input_names")
    outputs = _renamed(outputs, output_names, "output_names")
    if twice := [name for name, count in Counter(inputs + outputs).items() if count > 1]:
        cause = f"two of the file's inputs and outputs would be named {twice[0]!r}"
        raise ExportError(cause, remedy="Give each a name of its own.")
    return inputs, outputs


def _renamed(defaults: list[str], given: Names, option: str) -> list[str]:
    known = f"The file has {', '.join(defaults) or 'none'}."
    if given is None:
        return defaults
    if isinstance(given, list | tuple):
        if len(given) > len(defaults):
            raise ExportError(f"{option} has {len(given)} names, which is too many", remedy=known)
        given = dict(zip(defaults, given))
    if not isinstance(given, Mapping) or not all(type(n) is str and n for n in given.values()):
        raise TypeError(f"{option} takes a list of names, or a dict from old names to new ones")
    if strangers := [name for name in given if name not in defaults]:
        raise ExportError(f"{option} renames {strangers[0]!r}, which is not there", remedy=known)
    return [given.get(name, name) for name in defaults]
