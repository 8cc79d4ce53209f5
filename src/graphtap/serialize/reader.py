"""Builds a graph from a file, trusting nothing in it."""

from __future__ import annotations

import inspect
import operator
import os
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import torch

from graphtap.errors import GraphtapError, GraphtapWarning
from graphtap.files.atomic import named_after
from graphtap.files.paths import find_again
from graphtap.graph import Graph, Mode, Node, Region, Scope, Source, Stats, Value, Varies, ir
from graphtap.graph.targets import Unbound
from graphtap.graph.trees import leaves
from graphtap.graph.verifier import verify
from graphtap.serialize import (
    AGAIN,
    MAX_DEPTH,
    VERSION,
    MalformedError,
    brief,
    known,
    weights_beside,
)
from graphtap.serialize.document import read_document
from graphtap.serialize.literals import Decoder, torch_constant
from graphtap.serialize.rows import Row, at, checked, count, maybe, one_of, string
from graphtap.serialize.weights import Weights, read_weights


def read(graph: Graph, path: Path, bind: Mapping[str, object]) -> None:
    """Fill an empty graph."""
    reader = _Reader(graph, path, bind)
    document = read_document(path)
    try:
        reader.read(document)
    except (
        MalformedError,
        GraphtapError,
        ValueError,
        TypeError,
        RuntimeError,
        IndexError,
        OverflowError,
    ) as error:
        cause = brief(f"the file is damaged{reader.where and f' at {reader.where}'}: {error}")
        raise GraphtapError(cause, place=path, remedy=AGAIN) from None
    if strangers := [key for key in bind if key not in reader.symbols]:
        remedy = f"It can bind {brief(', '.join(reader.bindable)) or 'nothing'}."
        raise GraphtapError(
            f"nothing in the file is named {strangers[0]!r}", place=path, remedy=remedy
        )
    if not reader.weights:
        return
    places = weights_beside(named_after(path)), weights_beside(path)
    place = next(filter(os.path.lexists, places), places[0])
    tensors = read_weights(Weights(reader.weights, reader.digest), place)
    if tensors is None:
        warnings.warn(f"{place} is missing, so the graph cannot run", GraphtapWarning, stacklevel=3)
    else:
        graph.tensors = tensors


class _Reader:
    def __init__(self, graph: Graph, path: Path, bind: Mapping[str, object]) -> None:
        self.where = ""
        self.weights: dict[Value, str] = {}
        self.digest: str | None = None
        self.symbols: dict[str, object] = {}
        self.bindable: list[str] = []
        self._graph, self._path, self._bind = graph, path, bind
        self._literal = Decoder(self._value, self._symbol)
        self._unbound: dict[str, Unbound] = {}
        self._fields: dict[str, tuple[str, ...]] = {}
        self._classes: dict[tuple[str, str], type] = {}
        self._parameters: list[tuple[Unbound, list[object]]] = []
        self._modes, self._sources = list[Mode](), list[Source]()
        self._scopes, self._values = list[Scope](), list[Value]()
        self._nodes: list[Node] = []  # with those in regions

    def read(self, document: dict[str, object]) -> None:
        graph, top = self._graph, Row(document)
        version = int(one_of(str(top.take("version", int)), [str(n + 1) for n in range(VERSION)]))
        top.take("format", str), top.take("torch", str, "")
        graph.name, graph.complete = top.take("name", str), top.take("complete", bool)
        rows = top.take("nodes", list)
        self._nodes = [Node("", "op") for _ in rows]
        for key, item in top.take("symbols", dict).items():
            with self._row(f"symbols[{key!r:.40}]", item) as row:
                self._add_symbol(key, row)
        self._table(top, "modes", self._modes, _mode)
        self._table(top, "sources", self._sources, _source)
        self._sources = find_again(self._sources, self._path)
        self._table(top, "scopes", self._scopes, self._scope)
        self._table(top, "values", self._values, self._new_value)
        graph.mode = at(self._modes, top.take("mode", int), "mode")
        graph.arguments = {
            name: self._literal(item) for name, item in top.take("arguments", dict).items()
        }
        graph.keywords = top.each("keywords", string) if version > 1 else ()
        weights = top.take("weights", bool if version == 1 else None)
        if weights is False:
            self.weights = {}
        elif version > 1:
            self.digest = checked(weights, str, "'weights'")
        # Each would be a copy, without bound.
        if len(set(self.weights.values())) < len(self.weights):
            raise MalformedError("two values name the same weight")
        top.close()
        for function, parameters in self._parameters:
            function.parameters = [
                self._parameter(*checked(item, list, "a parameter")) for item in parameters
            ]
        for position, (node, item) in enumerate(zip(self._nodes, rows)):
            with self._row(f"nodes[{position}]", item) as row:
                node.regions = row.each("regions", self._region) if version > 1 else ()
                self._fill(node, row, Node("", "op", mode=graph.mode), 0)
        graph.nodes = _outermost(self._nodes)
        verify(graph)
        self._verify_owners()

    @contextmanager
    def _row(self, where: str, item: object) -> Iterator[Row]:
        outer, self.where = self.where, where
        yield (row := Row(item))
        row.close()
        self.where = outer

    def _table(self, top: Row, key: str, table: list[Any], make: Callable[[Row], Any]) -> None:
        """A row can refer only to those before it, so there are no cycles."""
        for position, item in enumerate(top.take(key, list)):
            with self._row(f"{key}[{position}]", item) as row:
                table.append(make(row))

    def _add_symbol(self, key: str, row: Row) -> None:
        unbound = self._unbound[key] = Unbound(key, row.take("name", str), row.take("short", str))
        unbound.text = row.take("text", str, "") or unbound.name or "?"
        self._parameters.append((unbound, row.take("parameters", list, [])))
        self._fields[key] = row.each("fields", string)
        resolved = known.resolve(row.take("path", str, ""))
        self.symbols[key] = self._bind.get(key, unbound if resolved is None else resolved)
        self.bindable += [key] if resolved is None else []

    def _parameter(self, name: str, *default: object) -> inspect.Parameter:
        given = self._literal(default[0]) if default else inspect.Parameter.empty
        return inspect.Parameter(
            string(name) or "?", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=given
        )

    def _symbol(self, key: Any, use: str) -> object:
        if string(key) not in self.symbols:
            raise MalformedError(f"there is no symbol {key!r:.40}")
        found = self.symbols[key]
        if key in self._bind or use == "target" or (use != "record" and known.is_literal(found)):
            return found
        if use == "object":
            return self._unbound[key]
        # A class of the same name stands in, so that results need no binding.
        if (key, use) not in self._classes:
            self._classes[key, use] = _stand_in(self._unbound[key], use, self._fields[key])
        return self._classes[key, use]

    def _scope(self, row: Row) -> Scope:
        return Scope(
            row.choose("kind", ("module", "function")),
            row.take("name", str),
            maybe(self._scopes, row.take("parent", int, None), "scope"),
            row.take("type", str, ""),
            maybe(self._sources, row.take("source", int, None), "source"),
        )

    def _value(self, position: object) -> Value:
        return at(self._values, position, "value")  # type: ignore[no-any-return]

    def _new_value(self, row: Row) -> Value:
        value = Value(at(self._nodes, row.take("node", int), "node"))
        if "dtype" in row.left:
            _describe_tensor(value, row)
        else:
            value.sample = self._literal(row.take("sample", None))
        value.base, value.same = (
            maybe(self._values, row.take(key, int, None), "value") for key in ("base", "same")
        )
        value.varies = Varies[
            row.choose("varies", [member.name.lower() for member in Varies], "never").upper()
        ]
        value.label = row.take("label", str, "")
        if (key := row.take("weight", str, None)) is not None:
            self.weights[value] = key
        return value

    def _fill(self, node: Node, row: Row, outer: Node, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise MalformedError(f"nodes nest more than {MAX_DEPTH} deep")
        nodes = self._nodes
        node.name, node.kind = row.take("name", str), row.choose("kind", get_args(ir.Kind))
        self._fill_call(node, row)
        node.result = self._literal(row.take("result", None, None))
        node.outputs = tuple(leaves(node.result, Value))
        node.writes = row.each("writes", self._value)
        node.after = row.each("after", lambda position: at(nodes, position, "node"))
        node.forward = maybe(nodes, row.take("forward", int, None), "node")
        node.marks = frozenset(row.each("marks", lambda mark: one_of(mark, get_args(ir.Mark))))
        node.phase = row.choose("phase", get_args(ir.Phase), outer.phase)
        node.mode = (
            at(self._modes, row.take("mode", int), "mode") if "mode" in row.left else outer.mode
        )
        node.scope = (
            maybe(self._scopes, row.take("scope", None), "scope")
            if "scope" in row.left
            else outer.scope
        )
        node.source = (
            maybe(self._sources, row.take("source", None), "source")
            if "source" in row.left
            else outer.source
        )
        inner = row.take("inner", list, ())
        node.inner = tuple(Node("", "op") for _ in inner)
        for position, item in enumerate(inner):
            with self._row(f"{self.where}.inner[{position}]", item) as part:
                self._fill(node.inner[position], part, node, depth + 1)

    def _region(self, item: object) -> Region:
        with self._row(f"{self.where}.regions", item) as row:
            return Region(
                list(row.each("nodes", lambda position: at(self._nodes, position, "node"))),
                row.each("parameters", self._value),
                row.each("results", self._literal),
                dict(row.each("shapes", self._shape)),
            )

    def _shape(self, item: object) -> tuple[Value, tuple[int, ...]]:
        position, shape = checked(item, list, "a value and its shape")
        return self._value(position), tuple(map(count, checked(shape, list, "a shape")))

    def _fill_call(self, node: Node, row: Row) -> None:
        node.args, node.names = row.each("args", self._literal), row.each("names", string)
        node.kwargs = {
            key: self._literal(item) for key, item in row.take("kwargs", dict, {}).items()
        }
        if len(node.names) != len(node.args) or (node.kind == "output" and len(node.args) != 1):
            raise MalformedError(f"it has {len(node.args)} args and {len(node.names)} names")
        if node.kind not in ("input", "parameter", "constant", "output"):
            node.target = self._symbol(key := row.take("target", str), "target")
            if key not in self._bind and (
                node.kind == "function" or not known.allows(node.target, node.args)
            ):
                node.target = self._unbound[key]

    def _verify_owners(self) -> None:
        """A value's name comes from its place in the node that made it."""
        owners = {value: node for node in self._nodes for value in ir.values_made(node)}
        for node in self._nodes:
            owners |= {value: node for region in node.regions for value in region.parameters}
        for position, value in enumerate(self._values):
            if owners.get(value) is not value.node:
                raise MalformedError(f"values[{position}] is not made by the node that it names")


def _outermost(table: list[Node]) -> list[Node]:
    """In the table, each node is followed by those in its regions."""
    rest = iter(table)

    def pass_regions(owner: Node, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise MalformedError(f"regions nest more than {MAX_DEPTH} deep")
        for node in (node for region in owner.regions for node in region.nodes):
            if next(rest, None) is not node:
                raise MalformedError(f"the regions of {owner.name} are not the rows that follow it")
            pass_regions(node, depth + 1)
        return owner

    return [pass_regions(node, 0) for node in rest]


def _device_type(name: str) -> str:
    """An accelerator's extension names its own, and need not be installed here."""
    if not re.fullmatch("[a-z][a-z0-9_]{0,31}", name):
        raise MalformedError(f"{name!r:.40} is not a type of device")
    return name


def _mode(row: Row) -> Mode:
    autocast = [
        (_device_type(k), torch_constant(torch.dtype, v))
        for k, v in row.take("autocast", dict, {}).items()
    ]
    return Mode(row.take("grad", bool, False), row.take("inference", bool, False), tuple(autocast))


def _source(row: Row) -> Source:
    line, span = count(row.take("line", int)), row.each("span", count)
    if span and (len(span) != 3 or span[0] < line):
        raise MalformedError("a span is a line at or after the first, and two columns")
    return Source(row.take("file", str), line, span or None)


def _describe_tensor(value: Value, row: Row) -> None:
    value.dtype = torch_constant(torch.dtype, row.take("dtype", str))
    value.device, value.requires_grad = (
        torch.device(row.take("device", str)),
        row.take("requires_grad", bool, False),
    )
    value.shape = tuple(map(count, row.take("shape", list)))
    strides = row.take("strides", None)
    value.strides = (
        None if strides is None else tuple(map(count, checked(strides, list, "'strides'")))
    )
    value.dims = row.each("dims", lambda name: name and string(name))
    if (strides is not None and len(strides) != len(value.shape)) or len(value.dims) not in (
        0,
        len(value.shape),
    ):
        raise MalformedError("its shape, strides and dims differ in length")
    if "stats" in row.left:
        stats = Row(row.take("stats", dict))
        numbers = [stats.take(name, None) for name in Stats._fields]
        stats.close()
        low, high, mean, spread = (
            numbers[:4] if numbers[:4] == [None] * 4 else map(float, numbers[:4])
        )
        value.stats = Stats(low, high, mean, spread, *map(count, numbers[4:]))


def _stand_in(symbol: Unbound, use: str, fields: tuple[str, ...]) -> type:
    members: dict[str, object] = {"__module__": symbol.name.rpartition(".")[0]}
    if use == "record":
        return type(symbol.short, (OrderedDict,), members)
    getters = {
        name: property(operator.itemgetter(i))
        for i, name in enumerate(fields)
        if not name.startswith("_")
    }
    return type(symbol.short, (tuple,), members | getters | {"_fields": fields})
