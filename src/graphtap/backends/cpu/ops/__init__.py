"""The CPU's op table: the generic lowerings, and those that call its library."""

# Importing a module enters its lowerings in the table.
from graphtap.backends.cpu.ops import (  # noqa: F401
    accumulation,
    attention,
    convolution,
    matmul,
    pooling,
    scatter,
    search,
)
from graphtap.backends.cpu.ops.table import SPECIFIC
from graphtap.compiler.frontend.ops import GENERIC

LOWERINGS = GENERIC | SPECIFIC
