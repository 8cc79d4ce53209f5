"""The lowerings that are the CPU's own. They take precedence over the generic ones."""

from graphtap.compiler.frontend.ops.table import OpTable

SPECIFIC = OpTable()
lowers_on_cpu = SPECIFIC.lowers
