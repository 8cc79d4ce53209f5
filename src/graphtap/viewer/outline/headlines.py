"""What to call things, in the user's own words where the source is at hand."""

import ast
import linecache
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from graphtap.analysis import units
from graphtap.files.paths import without_folders
from graphtap.graph import Node, Scope, Source, Value
from graphtap.graph.printer import printable, show_leaf, show_type
from graphtap.graph.signatures import full_name, short_name

LONGEST = 44  # characters
_COMPOUND = (
    ast.Call,
    ast.BinOp,
    ast.Compare,
    ast.Subscript,
    ast.ListComp,
    ast.List,
    ast.Tuple,
    ast.IfExp,
)


def line_of(source: Source, offset: int = 0) -> str:
    """A loaded graph names any file it likes, so only Python source is read."""
    is_source = source.file in linecache.cache or (
        source.file.endswith((".py", ".pyx")) and os.path.isfile(source.file)
    )
    return linecache.getline(source.file, source.line + offset).rstrip() if is_source else ""


def of_node(node: Node) -> str:
    """The expression that made the call.

    Where that is in torch, as for an optimizer, the function's name.
    """
    name = short_name(node.target)
    if node.kind == "check":
        return f"check: is {show_leaf(node.args[1])}"
    if (
        node.phase != "forward"
        or node.source is None
        or (node.scope and node.scope.source == node.source)
    ):
        return name
    text = _expression(node.source, name == "setitem")
    if name == "bool" and text and "bool(" not in text:  # an `if` asked
        # In `a is None or b`, Python 3.11 gives the test of `b` the position of the comparison.
        return name if " is " in text else f"bool({text})"
    # print(x) makes such a node.
    is_made_on_the_way = re.fullmatch(r"\w+\([^(]*\)", text) and name.strip("_") not in text
    return name if is_made_on_the_way or not text else text


def of_scope(scope: Scope) -> str:
    """A module's path from the module that called it, or a function's name."""
    if scope.kind == "function":
        return scope.name.rpartition(".")[2] + "()"
    outer = scope.parent.module if scope.parent else ""
    path = scope.name.removeprefix(outer + ".") if outer else scope.name
    if path.isdigit():  # an index says little without the name of its list
        named = re.search(r"[^.]*[^.\d][^.]*(\.\d+)+$", scope.name)
        return named[0] if named else f"{scope.name}: {scope.type}"
    return path or scope.type


def class_of(method: Scope) -> str:
    return method.name.rpartition(".")[0].rpartition(".")[2].removeprefix("<locals>")


def of_op(node: Node) -> str:
    return full_name(node.target).removesuffix(".default")


def of_values(values: Iterable[Value]) -> str:
    """What an edge says."""
    values = list({value.first: value for value in values}.values())
    if len(values) == 1:
        return shorten(_type(values[0]).partition("@")[0])
    if values and all(value.label.endswith(".grad") for value in values):
        return units.plural(len(values), "gradient")
    types = list(dict.fromkeys(_type(value).partition("@")[0] for value in values))
    types = [shorten(text) for text in types]
    if len(types) == 1:
        return f"{types[0]}, {len(values)} tensors"
    return f"{types[0]} +{len(values) - 1} more" if types else ""


def of_type(value: Value) -> str:
    """A tensor's dtype and shape, or a number itself."""
    if value.is_tensor:
        return _type(value).removesuffix("@meta")
    return printable(without_folders(show_leaf(value.sample)))


def _type(value: Value) -> str:
    if not value.is_tensor:
        return show_type(value)
    return _tensor_type(value.dtype, value.shape, value.dims, value.device)


@lru_cache(maxsize=1 << 14)
def _tensor_type(dtype: Any, shape: tuple[int, ...], dims: Any, device: Any) -> str:
    example = Value(Node("", "input"), shape, dtype=dtype, device=device, dims=dims)
    return printable(show_type(example))


def last_words(name: str) -> str:
    """`q_proj.weight`, of a long path."""
    return ".".join(name.split(".")[-2:])


def shorten(text: str, longest: int = LONGEST) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def text_of(source: Source, is_assignment: bool = False) -> str:
    if source.span is None:
        return ""
    last, start, stop = source.span
    lines = [line_of(source, offset).encode() for offset in range(min(last - source.line, 20) + 1)]
    if not is_assignment:  # the position of `x[mask] = 0` covers only its target
        lines[-1] = lines[-1][:stop]
    lines[0] = lines[0][start:]
    return "\n".join(line.decode(errors="replace") for line in lines)


@lru_cache(maxsize=1 << 14)
def _expression(source: Source, is_assignment: bool) -> str:
    text = text_of(source, is_assignment)
    # The text is of no use when an iterator made the call.
    if not text.strip() or re.match(r"(async +)?(for|with)\b", text):
        return ""
    for candidate in (text, f"({text})"):
        try:
            return _abridge(ast.parse(candidate).body[0], text)
        except (SyntaxError, ValueError, IndexError, RecursionError):
            continue
    return shorten(" ".join(text.split()))


def _abridge(statement: ast.stmt, text: str) -> str:
    """What earlier calls computed is left out of a long expression: `.transpose(1, 2)`."""
    tree = statement.value if isinstance(statement, ast.Expr) else statement
    if isinstance(tree, (ast.If, ast.While, ast.Assert)):
        tree = tree.test
    if len(whole := ast.unparse(tree)) <= LONGEST - 12:
        return whole if "\n" in text or "#" in text else text.strip()
    gap = ast.Name("…")
    if (
        isinstance(tree, ast.Call)
        and isinstance(tree.func, ast.Attribute)
        and isinstance(tree.func.value, _COMPOUND)
    ):
        tree.func.value = gap
    if isinstance(tree, ast.BinOp):
        tree.left, tree.right = (
            gap if isinstance(side, _COMPOUND) else side for side in (tree.left, tree.right)
        )
    if isinstance(tree, ast.Call) and len(ast.unparse(tree)) > LONGEST:
        tree.args, tree.keywords = [gap], []
    if not re.search(r"\w", ast.unparse(tree)):
        return shorten(" ".join(whole.split()))
    return shorten(
        " ".join(ast.unparse(tree).split()).replace("….", ".").removeprefix("torch.nn.functional.")
    )
