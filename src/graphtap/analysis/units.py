"""Numbers as people read them."""

from collections.abc import Sequence


def count(number: float) -> str:
    """`640`, `8.4 M`, `131 M`, `6.7 B`."""
    return _scaled(number, ("", "k", "M", "B", "T"), 1000)


def flops(number: float) -> str:
    return _scaled(number, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"), 1000)


def size(number: float) -> str:
    return _scaled(number, ("B", "KiB", "MiB", "GiB", "TiB"), 1024)


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"), 1000)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' if number != 1 else ''}"


def aligned(rows: Sequence[Sequence[str]], words: int = 1) -> list[str]:
    """The lines of a table whose first `words` columns are text, and the rest figures."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    pads = [str.ljust if index < words else str.rjust for index in range(len(widths))]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths)).rstrip()
        for row in rows
    ]


def _scaled(number: float, units: Sequence[str], step: int) -> str:
    power = 0
    while abs(number) >= 999.5 and power < len(units) - 1:
        number, power = number / step, power + 1
    return f"{number:.{int(power > 0 and abs(number) < 99.95)}f} {units[power]}".rstrip()
