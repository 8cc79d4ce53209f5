"""What the source code calls the results and the operands of a call."""

import ast
import re
from functools import lru_cache

from graphtap.graph import Node, Scope, Source, Value
from graphtap.graph.signatures import short_name
from graphtap.viewer.outline.headlines import line_of, text_of

_TARGETS = re.compile(r"\s*((?:[\w.]+, *)*[\w.]+)(?:: [^=]+)? [-+*/]?= ")
_RETURN = re.compile(r"\s*return ")
_RETURNED = ("return",)


def variable_of(value: Value) -> str:
    """The variable that the value was assigned to, or an empty string."""
    node = value.node
    if value not in node.outputs:
        return ""
    names = _names_for(node)
    return names[node.outputs.index(value)] if len(names) == len(node.outputs) else ""


def of_operand(node: Node, position: int) -> str:
    """The variable that gave the call this one of its inputs, or an empty string."""
    inputs = node.inputs
    is_in_torch = node.scope and node.scope.source == node.source
    if node.phase != "forward" or node.source is None or is_in_torch or position >= len(inputs):
        return ""
    operands = _operands(node.source, short_name(node.target), len(inputs))
    operands = operands[1:] if len(operands) == len(node.args) + 1 else operands  # `torch.` is none
    if len(operands) != len(node.args):
        return ""
    return next((name for name, arg in zip(operands, node.args) if arg is inputs[position]), "")


@lru_cache(maxsize=1 << 12)
def _operands(source: Source, function: str, tensors: int) -> tuple[str, ...]:
    """For each positional argument, with any receiver, its variable if it is one."""
    try:
        tree = ast.parse(f"({text_of(source)})", mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        return ()
    operands: list[ast.expr] = []
    if isinstance(tree, ast.BinOp) and tensors == 2:  # torch takes `2 * x` for `x * 2`
        operands = [tree.left, tree.right]
    elif isinstance(tree, ast.Subscript):
        operands = [tree.value, tree.slice]
    elif isinstance(tree, ast.Call) and isinstance(tree.func, ast.Attribute):
        operands = [tree.func.value, *tree.args] if tree.func.attr == function else []
    return tuple(each.id if isinstance(each, ast.Name) else "" for each in operands)


def replaces_its_input(node: Node) -> bool:
    """As in `x = x.float()`, after which the program has only the result."""
    if node.source is None or node.source.span is None:
        return False
    names = _assigned(node.source)
    expression = line_of(node.source)[node.source.span[1] :]
    return len(names) == 1 and names[0] in re.findall(r"\w+", expression)


def _names_for(node: Node) -> tuple[str, ...]:
    source, scope = node.source, node.scope
    if node.phase != "forward" or source is None:
        return ()
    if scope and scope.source == source:  # the call is in torch's own code
        if not _is_result_of(scope, node):
            return ()
        scope = scope.parent
    while source and not (scope and scope.source == source):
        names = _assigned(source)
        if names != _RETURNED:
            return names
        source, scope = (scope.source, scope.parent) if scope else (None, None)
    return ()


def _is_result_of(module: Scope, node: Node) -> bool:
    """The recorder names that node after the module."""
    suffix = node.name.removeprefix(module.name)
    return suffix != node.name and (not suffix or suffix.lstrip("_").isdigit())


@lru_cache(maxsize=1 << 14)
def _assigned(source: Source) -> tuple[str, ...]:
    """The targets of the statement, if the expression is its whole value."""
    if source.span is None:
        return ()
    last, start, stop = source.span
    rest = line_of(source, last - source.line).encode()[stop:].strip()
    if rest and not rest.startswith(b"#"):
        return ()
    line = line_of(source)
    if (found := _RETURN.match(line)) and found.end() == start:
        return _RETURNED
    # The position of `x += y` covers the statement.
    if (found := _TARGETS.match(line)) and start in (found.end(), found.start(1)):
        return tuple(target.strip().rpartition(".")[2] for target in found[1].split(","))
    return ()
