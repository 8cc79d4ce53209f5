"""Takes an exported program apart until a converter can take it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram

from graphtap.errors import ExportError
from graphtap.export import naming
from graphtap.export.formulas.table import parts_of, standard
from graphtap.export.report import first_line

T = TypeVar("T")


def converted(
    exported: ExportedProgram,
    table: dict[object, Callable[..., object]],
    convert: Callable[[ExportedProgram], T],
    culprit: Callable[[ExportedProgram, Exception], torch.fx.Node | None],
    converter: str,
) -> T:
    """Convert.

    Each op that the converter fails on is taken apart, if torch knows how, for another try.
    """
    table, failures = dict(table), []
    while True:
        decomposed = exported.run_decompositions(table)
        try:
            return convert(decomposed)
        except Exception as error:
            failures.append((op := culprit(decomposed, error), error))
        # Without a culprit, it may be a part of an op that the converter took apart itself.
        target: object = op and op.target
        more: dict[object, Any] = {target: parts_of(target)} if op else standard()
        if not (more := {key: parts for key, parts in more.items() if parts and key not in table}):
            break
        table |= more
    # The user knows nothing of primitives, so the last op of theirs gets the blame.
    op, reason = next(
        (f for f in reversed(failures) if f[0] and "prims." not in str(f[0].target)), failures[0]
    )
    cause = f"{converter} cannot convert {op.target if op else 'the graph'}: {first_line(reason)}"
    remedy = (
        "Write that with other ops, or put it in an autograd.Function "
        "and use graphtap.register_export."
    )
    raise ExportError(cause, place=op and naming.about(op).get("source"), remedy=remedy) from reason
