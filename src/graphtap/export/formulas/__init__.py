"""ATen ops that the ONNX and Core ML converters refuse or get wrong, in terms of ops that they get
right.
"""

from graphtap.export.formulas import coreml, indexing, pointwise, reductions, scans, windows  # noqa: F401 (they fill the table)
from graphtap.export.formulas.table import table_for

__all__ = ["table_for"]
