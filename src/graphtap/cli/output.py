"""What the commands print: tables and progress on a terminal, plain text in a pipe, or JSON."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from graphtap.analysis import units
from graphtap.graph.printer import printable


class Output:
    """Results go to standard output, and all else to standard error."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self._results, self._notes = Console(file=sys.stdout), Console(file=sys.stderr)
        self.is_terminal = self._results.is_terminal

    def guarding_json(self) -> AbstractContextManager[object]:
        """What the user's model prints must not land in the middle of our JSON."""
        return redirect_stdout(sys.stderr) if self.as_json else nullcontext()

    def data(self, data: dict[str, object]) -> None:
        if self.as_json:
            print(json.dumps(data, indent=2, default=str), file=self._results.file, flush=True)

    def line(self, text: str = "", style: str = "") -> None:
        if not self.as_json:
            _write(self._results, text, style)

    def note(self, text: str) -> None:
        _write(self._notes, text, "dim")

    def error(self, text: str) -> None:
        _write(self._notes, f"graphtap: {text}", "red")
        self.data({"error": text})

    def table(self, columns: Sequence[str], rows: Sequence[Sequence[str]], words: int = 1) -> None:
        """The first `words` columns are text, and the rest figures.

        On a narrow terminal the second gives way.
        """
        if self.as_json:
            return
        cells = [list(map(printable, row)) for row in (columns, *rows)]
        if not self.is_terminal:
            self.line("\n".join(units.aligned(cells, words)))
            return
        widths = [max(map(len, column)) for column in zip(*cells)]
        # Figures are never cut short.
        for _ in range(sum(widths) + 2 * len(widths) - 2 - self._results.width):
            widest = max(range(words), key=lambda index: widths[index] * (2 if index == 1 else 1))
            widths[widest] = max(widths[widest] - 1, 4)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, (column, width) in enumerate(zip(columns, widths)):
            table.add_column(
                column, justify="left" if index < words else "right", max_width=width, no_wrap=True
            )
        for row in cells[1:]:
            table.add_row(*map(Text, row))
        self._results.print(table)

    @contextmanager
    def progress(self, text: str, total: int | None = None) -> Iterator[Callable[..., None]]:
        """The function that it gives counts a step, and may rename the task."""
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
        )
        is_silent = not self._notes.is_terminal
        with Progress(
            *columns, console=self._notes, transient=True, disable=is_silent, refresh_per_second=4
        ) as bar:
            task = bar.add_task(printable(text), total=total)
            yield lambda text=None: bar.update(
                task, advance=1, description=text and printable(text)
            )


def _write(console: Console, text: str, style: str) -> None:
    text = "\n".join(map(printable, text.split("\n")))
    if console.is_terminal:
        console.print(Text(text, style), soft_wrap=True)
    else:
        encoding = console.encoding  # a pipe may be ASCII
        print(text.encode(encoding, "replace").decode(encoding), file=console.file, flush=True)
