"""Rewrites the ATen ops that a converter refuses or gets wrong, in terms of other ops."""

from graphtap.export.formulas import coreml, indexing, pointwise, reductions, scans, windows  # noqa: F401 (they fill the table)
from graphtap.export.formulas.table import table_for

__all__ = ["table_for"]
