"""Lowerings that are slower than ATen, for the calls that the CPU's own would leave to it."""

from graphtap.compiler.frontend.ops.table import OpTable

SPARE = OpTable()
lowers_without_aten = SPARE.lowers
