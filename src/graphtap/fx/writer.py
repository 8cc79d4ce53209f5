"""Writes a graph's calls into an fx graph."""

from __future__ import annotations

import keyword
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx, nn

from graphtap.graph import Mode, Node, Region, Value, evaluator, modes, trees
from graphtap.graph.interpreter import Interpreter, successful_calls
from graphtap.graph.signatures import SCRIPTS, short_name
from graphtap.graph.targets import expect, set_data

# fx writes an argument into its source code as its repr.
_SPELLED = {
    type(None),
    bool,
    int,
    float,
    str,
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
}


class FxWriter(Interpreter[fx.Node]):
    """Writes calls into an fx graph.

    What they use from outside becomes an attribute, shared and not copied.
    """

    def __init__(self, mode: Mode, tensors: Mapping[Value, object]) -> None:
        super().__init__({})
        self.graph = fx.Graph()
        self._tensors = tensors
        self._outer = self._mode = mode
        self._switches: fx.Node | None = None
        self._attributes: dict[str, object] = {}
        self._paths: dict[int, str] = {}  # by id of what is held
        self._folders: set[str] = set()

    def take(self, inputs: Iterable[Value]) -> None:
        for value in inputs:
            node = self.env[value] = self.graph.create_node(
                "placeholder", "x", name=_identifier(value.name)
            )
            node.target = node.name

    def add(self, calls: Sequence[Node]) -> None:
        for call in calls:  # first, so that no parameter takes its module's path
            if isinstance(call.target, nn.Module):
                self.path(call.target, call.name or "module")
        self.run(calls)

    def call(self, node: Node) -> None:
        self.switch(node.mode)
        args, kwargs = self.argument((node.args, node.kwargs))
        if node.regions:
            modules = [
                self.attribute(_as_module(node, region, self._tensors), node.name)
                for region in node.regions
            ]
            run = run_cond if node.kind == "cond" else run_loop
            written = self.graph.call_function(run, (*modules, *args))
        else:
            written = self._write_call(node, args, kwargs)
        written.meta["graphtap"] = node
        self.bind(node.result, written)

    def finish(self, output: object, name: str) -> fx.GraphModule:
        self.switch(self._outer)
        self.graph.output(self.argument(output))
        return fx.GraphModule(self._attributes, self.graph, _identifier(name or "Graph"))

    def argument(self, tree: Any) -> Any:
        """A tree in the terms that fx can write down."""
        kind, function = type(tree), self.graph.call_function
        if kind is Value:
            return self._look_up(tree)
        if kind in _SPELLED:
            return tree
        if kind in (tuple, list):
            return kind(map(self.argument, tree))
        if kind is slice:
            return slice(*self.argument((tree.start, tree.stop, tree.step)))
        if kind is dict and all(type(key) in (str, int) for key in tree):
            return {key: self.argument(item) for key, item in tree.items()}
        if kind is dict:
            return function(dict, (self.argument(list(tree.items())),))
        if kind is trees.Record:
            return function(rebuild, self.argument((tree.cls, tree.attributes, tree.entries)))
        if isinstance(tree, tuple):
            return function(trees.make_tuple, self.argument((kind, *tree)))
        return self.attribute(trees.put_together(tree), short_name(tree))

    def item(self, result: fx.Node, key: object) -> fx.Node:
        return self.graph.call_function(operator.getitem, (result, self.argument(key)))

    def require_length(self, result: fx.Node, template: Sized) -> None:
        varies = any(value.varies for value in trees.leaves(template, Value))
        if varies and not isinstance(template, dict):
            length = self.graph.call_function(len, (result,))
            self.graph.call_function(expect, (length, len(template)))

    def _look_up(self, value: Value) -> object:
        value = value.same if value not in self.env and value.same else value
        if value not in self.env:
            self.env[value] = self.attribute(evaluator.substitute(value, self._tensors), value.name)  # type: ignore[arg-type]
        return self.env[value]

    def _write_call(self, call: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        target, name, create = call.target, _identifier(call.name), self.graph.create_node
        if all(key.isidentifier() and not keyword.iskeyword(key) for key in kwargs):
            if isinstance(target, nn.Module):
                return create("call_module", self._paths[id(target)], args, kwargs, name)
            if call.kind == "function":
                return create("call_method", "apply", (self.argument(target), *args), kwargs, name)
            if (
                args
                and isinstance(args[0], fx.Node)
                and (method := _tensor_methods().get(id(target)))
            ):
                return create("call_method", method, args, kwargs, name)
            if _has_usable_name(target):
                return create("call_function", target, args, kwargs, name)
        held = self.attribute(evaluator.callable_of(call), short_name(target))
        return create("call_function", call_with, (held, args, kwargs), name=name)

    def switch(self, mode: Mode) -> None:
        if mode == self._mode:
            return
        if self._switches is None:
            self._switches = self.graph.create_node("call_function", ExitStack, name="modes")
            self.graph.on_generate_code(lambda _: _with_modes)
        self.graph.call_function(switch, (self._switches, tuple(self._outer), tuple(mode)))
        self._mode = mode

    def attribute(self, thing: object, name: str) -> fx.Node:
        return self.graph.create_node("get_attr", self.path(thing, name))

    def path(self, thing: object, name: str) -> str:
        """The name itself, unless that would put it on top of, or inside, something else."""
        if id(thing) not in self._paths:
            parts = [re.sub(r"\W", "_", part, flags=re.ASCII) or "_" for part in name.split(".")]
            folders = [".".join(parts[:end]) for end in range(1, len(parts))]
            if not _reserved().isdisjoint(parts) or not self._attributes.keys().isdisjoint(folders):
                parts, folders = ["_".join(parts)], []
            path, count = ".".join(parts), 0
            while path in self._attributes or path in self._folders or path in _reserved():
                count += 1
                path = f"{'.'.join(parts)}_{count}"
            self._attributes[path], self._paths[id(thing)] = thing, path
            self._folders.update(folders)
        return self._paths[id(thing)]


def _as_module(owner: Node, region: Region, tensors: Mapping[Value, object]) -> fx.GraphModule:
    """It takes the region's parameters, and then what its owner captures."""
    writer = FxWriter(owner.mode, tensors)
    writer.take([*region.parameters, *owner.args[-1]])
    writer.add(list(successful_calls(region.nodes)))
    return writer.finish(region.results, owner.kind)


def _identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return (
        name
        if name.isidentifier() and not keyword.iskeyword(name) and name != "self"
        else f"_{name}"
    )


@cache
def _reserved() -> frozenset[str]:
    return frozenset([*keyword.kwlist, *dir(fx.GraphModule({}, fx.Graph()))])


@cache
def _tensor_methods() -> dict[int, str]:
    methods = {name: getattr(Tensor, name) for name in dir(Tensor)}
    # Of two names for one method, its own comes last and wins.
    names = sorted(methods, key=lambda name: getattr(methods[name], "__name__", "") == name)
    return {
        id(methods[name]): name for name in names if callable(methods[name]) and name != "__class__"
    }


def _has_usable_name(target: Any) -> bool:
    """fx writes some calls wrongly.

    It calls what is torch's by its dotted name, which need not lead to it. And it writes `-2 ** x`
    for pow(-2, x).
    """
    try:
        root, _, rest = fx.node._get_qualified_name(target).partition(".")
        if fx.graph._is_from_torch(target):
            return root == "torch" and operator.attrgetter(rest)(torch) is target
    except (AttributeError, RuntimeError):
        return False
    return target is not operator.pow and not isinstance(target, SCRIPTS)


def _with_modes(body: list[str]) -> list[str]:
    """Puts the switches in a `with`, so that an exception restores the caller's modes."""
    before, opening, after = re.split(
        r"(\w+ = contextlib_ExitStack\w*\(\)\n|\Z)", "".join(body), maxsplit=1
    )
    if not opening:
        return body
    block = "".join(f"    {line}" for line in after.splitlines(keepends=True))
    return [before, f"with {opening.split()[2]} as {opening.split()[0]}:\n", block]


# What the generated code calls.


def switch(stack: ExitStack, outer: tuple[Any, ...], mode: tuple[Any, ...]) -> None:
    """From here on, the settings in which `mode` differs from `outer` are changed."""
    stack.close()
    stack.enter_context(modes.switched(Mode(*outer), Mode(*mode)))


def rebuild(cls: type, attributes: dict[str, object], entries: dict[object, object]) -> Any:
    return trees.put_together(trees.Record(cls, attributes, entries))


def call_with(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    return function(*args, **kwargs)


def run_cond(then: nn.Module, otherwise: nn.Module, predicate: object, captured: Any) -> Any:
    return then(*captured) if predicate else otherwise(*captured)


def run_loop(body: nn.Module, goes_on: object, carried: Any, captured: Any) -> Any:
    while goes_on:
        goes_on, *carried = body(*carried, *captured)
    return tuple(carried)


_EFFECTS: Any = (expect, set_data, switch, call_with, run_cond, run_loop)
for _effect in _EFFECTS:  # or eliminate_dead_code() would drop them
    fx.node.has_side_effect(_effect)
