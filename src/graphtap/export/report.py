"""What an export tells its caller."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphtap.errors import GraphtapError
from graphtap.files.paths import portable_path
from graphtap.graph import Source


@dataclass(repr=False)
class ExportReport:
    """What a file takes and gives, how it was verified, and what it takes for granted."""

    inputs: list[str]
    outputs: list[str]
    state: list[str] = field(default_factory=list)  # what a Core ML model keeps between runs
    # Least and greatest size, by name.
    dimensions: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    runtime: str = ""  # what ran the file; empty if it was only loaded
    runs: int = 0  # on how many sets of inputs it was compared
    error: float | None = None  # the largest, as a fraction of its output's largest magnitude
    # The variations of the examples on which it was compared as well.
    variations: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [
            f"inputs: {', '.join(self.inputs) or 'none'}",
            f"outputs: {', '.join(self.outputs)}",
        ]
        lines += [f"state: {', '.join(self.state)}"] if self.state else []
        for name, (least, greatest) in self.dimensions.items():
            lines.append(
                f"dimension {name}: {least} "
                + ("or more" if greatest is None else f"to {greatest}")
            )
        if self.error is not None:
            sets = "1 set" if self.runs == 1 else f"{self.runs} sets"
            lines.append(
                f"verified by {self.runtime} on {sets} of inputs: largest error {self.error:.1e}"
            )
        if self.variations:
            lines.append(f"and on the examples {', '.join(self.variations)}")
        lines += [f"not compared: {reason}" for reason in self.not_compared]
        return "\n".join([*lines, *(f"assumed: {assumption}" for assumption in self.assumptions)])


def first_line(error: BaseException) -> str:
    """Of the error at the bottom of a chain. Converters wrap theirs in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return (
        f"{type(error).__name__}: "
        f"{next(iter(str(error).strip().splitlines()), '')[:400].rstrip('.')}"
    )


def reason_of(error: Exception) -> str:
    """For a file's metadata, so without a remedy, and with no absolute path."""
    if not isinstance(error, GraphtapError):
        return first_line(error)
    place = error.place
    if isinstance(place, Source):
        place = f"{portable_path(place.file)}:{place.line}"
    return f"{error.cause} (at {place})" if place else error.cause
