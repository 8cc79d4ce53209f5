"""The compiler's work grows in proportion to the graph. Work is counted in lines of Python."""

import operator
import sys

import pytest
import torch
from torch.fx import Graph, GraphModule

from graphtap.backends.cpu.target import CPU
from graphtap.compiler.pipeline import compile_plan

aten = torch.ops.aten


class Maker:
    """Builds an ATen graph directly, which is much faster than tracing one."""

    def __init__(self):
        self.graph = Graph()

    def input(self, *shape, dtype=torch.float32):
        node = self.graph.placeholder(f"x{len(self.graph.nodes)}")
        node.meta["val"] = torch.zeros(shape, dtype=dtype)
        return node

    def __call__(self, op, *args):
        node = self.graph.call_function(op, args)
        node.meta["val"] = op(*torch.fx.map_arg(args, lambda arg: arg.meta["val"]))
        return node


def scaled(make, n):
    x = make.input(4)
    return [make(aten.mul.Tensor, x, i) for i in range(n)]


def stack(make, n):
    return [make(aten.exp.default, make(aten.stack.default, scaled(make, n)))]


def cat(make, n):
    return [make(aten.sum.default, make(aten.cat.default, scaled(make, n)))]


def many_readers_of_a_stack(make, n):
    whole = make(aten.stack.default, scaled(make, n))
    return [make(aten.neg.default, make(aten.select.int, whole, 0, i)) for i in range(n)]


def chain(make, n):
    x = make.input(4)
    for _ in range(n):
        x = make(aten.neg.default, x)
    return [x]


def chain_of_products(make, n):
    x, weight = make.input(4, 4), make.input(4, 4)
    for _ in range(n):
        x = make(aten.relu.default, make(aten.mm.default, x, weight))
    return [x]


def chain_of_views(make, n):
    views = [make(aten.neg.default, make.input(4, 4))]
    for _ in range(n):
        views.append(make(aten.t.default, views[-1]))
    return views[-1:]


def many_readers_of_a_result(make, n):
    x = make(aten.exp.default, make.input(4))
    return [make(aten.mul.Tensor, x, i) for i in range(n)]


def long_sum(make, n):
    total, *terms = [make.input(4, 4) for _ in range(n)]
    for term in terms:
        total = make(aten.add.Tensor, total, term)
    return [total]


def unbind(make, n):
    rows = make(aten.unbind.int, make.input(n, 4))
    return [make(aten.neg.default, make(operator.getitem, rows, i)) for i in range(n)]


def selects(make, n):
    x = make.input(n, 2, 4)
    return [make(aten.neg.default, make(aten.select.int, x, 0, i)) for i in range(n)]


def row_by_row(make, n):
    whole = make.input(n, 4)
    for i, row in enumerate(scaled(make, n)):
        whole = make(aten.select_scatter.default, whole, row, 0, i)
    return [whole]


def many_updates(make, n):
    inputs = [make.input(4) for _ in range(n)]
    updated = [make(aten.add.Tensor, x, 1) for x in inputs]
    for x, new in zip(inputs, updated):
        make(aten.copy_.default, x, new)
    return []


def foreach(make, n):
    results = make(aten._foreach_neg.default, [make.input(4) for _ in range(n)])
    return [make(operator.getitem, results, i) for i in range(n)]


def calls_of_aten(make, n):
    return [make(aten.lgamma.default, x) for x in scaled(make, n)]


def constants(make, n):
    x = make(aten.ones.default, [4])
    for _ in range(n):
        x = make(aten.neg.default, x)
    return [x]


def module_of(program, n):
    make = Maker()
    make.graph.output(tuple(program(make, n)))
    return GraphModule({}, make.graph)


def lines_to_compile(module):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        compile_plan(module, CPU)
    finally:
        sys.settrace(previous)
    return lines


QUICK = [stack, many_readers_of_a_stack, row_by_row]
SLOW = [
    *(scaled, cat, many_readers_of_a_result, unbind, selects, many_updates, foreach),
    *(chain, chain_of_products, chain_of_views, long_sum, constants, calls_of_aten),
]


@pytest.mark.parametrize("program", QUICK + [pytest.param(x, marks=pytest.mark.slow) for x in SLOW])
def test_more_nodes_cost_no_more_each(program):
    compile_plan(module_of(program, 4), CPU)  # fills the caches of facts about ops
    step = CPU.fusion.loop_statements  # within one fused loop the cost does grow
    small, medium, large = (lines_to_compile(module_of(program, n * step)) for n in (1, 2, 3))
    assert large - medium < 1.005 * (medium - small)
