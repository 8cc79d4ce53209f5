"""A graph as a JSON document, with one row of each table on a line."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from graphtap.errors import GraphtapError
from graphtap.files.paths import make_portable, without_folders
from graphtap.graph import Graph, Mode, Node, Region, Scope, Source, Value, signatures
from graphtap.graph.ir import all_nodes
from graphtap.graph.printer import show_leaf
from graphtap.graph.verifier import verify
from graphtap.serialize import (
    FORMAT,
    MAX_BYTES,
    MAX_DEPTH,
    VERSION,
    MalformedError,
    known,
    weights_beside,
)
from graphtap.serialize.literals import Encoder, constant_name
from graphtap.serialize.weights import Weights, write_weights

K = TypeVar("K", bound=Hashable)
Row = dict[str, object]

_dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def write(graph: Graph, path: Path, *, weights: bool = False) -> None:
    verify(graph)  # as the reader will
    written = write_weights(graph, weights_beside(path)) if weights else None
    try:
        document = _Writer(graph, written).document()
    except MalformedError as error:
        raise GraphtapError(str(error), place=path.name) from None
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.write(
            "{\n" + ",\n".join(f'"{key}": {text}' for key, text in document.items()) + "\n}\n"
        )
        if file.tell() > MAX_BYTES:
            cause = (
                f"the graph takes {file.tell():,} bytes, and the format's limit is {MAX_BYTES:,}"
            )
            raise GraphtapError(cause, place=path.name, remedy="Record fewer steps.")


class _Table(Generic[K]):
    """Gives each thing its position, and makes its row on first sight."""

    def __init__(self, row: Callable[[K], Row]) -> None:
        self._row, self.positions, self.lines = row, dict[K, int](), list[str]()

    def __call__(self, thing: K | None) -> Any:
        if thing is not None and thing not in self.positions:
            line = _dumps(self._row(thing))  # which may add rows that this one refers to
            self.positions[thing] = len(self.lines)
            self.lines.append(line)
        return None if thing is None else self.positions[thing]


def _block(lines: list[str], brackets: str = "[]") -> str:
    return f"{brackets[0]}\n" + ",\n".join(lines) + f"\n{brackets[1]}" if lines else brackets


def _without_defaults(**row: object) -> Row:
    """Zero is a position, so it stays."""
    return {key: item for key, item in row.items() if item or type(item) is int}


class _Writer:
    def __init__(self, graph: Graph, weights: Weights | None) -> None:
        self._graph, self._weights = graph, weights
        self._nodes = {node: position for position, node in enumerate(all_nodes(graph.nodes))}
        self._mode = _Table(_mode_row)
        self._sources: dict[Source, int] = {}  # their rows are made together, at the end
        self._scope, self._value = _Table(self._scope_row), _Table(self._value_row)
        self._literal = Encoder(self._value, self._symbol)
        self._symbols: dict[str, Row] = {}
        # By id; it holds the object, so that the id stays its own.
        self._keys: dict[int, tuple[object, str]] = {}
        self._namesakes: Counter[str] = Counter()
        self._names = signatures.NameCache()

    def document(self) -> dict[str, str]:
        graph = self._graph
        head = {
            "format": FORMAT,
            "version": VERSION,
            "torch": str(torch.__version__),
            "name": graph.name,
            "complete": graph.complete,
            "weights": self._weights.digest if self._weights else False,
            "mode": self._mode(graph.mode),
            "arguments": {name: self._literal(tree) for name, tree in graph.arguments.items()},
        }
        head |= _without_defaults(keywords=graph.keywords)
        nodes = [_dumps(self._node_row(node, None, 0)) for node in self._nodes]
        return {
            **{key: _dumps(item) for key, item in head.items()},
            "symbols": _block(
                [f"{_dumps(key)}:{_dumps(row)}" for key, row in self._symbols.items()], "{}"
            ),
            "nodes": _block(nodes),
            "values": _block(self._value.lines),
            "scopes": _block(self._scope.lines),
            "sources": _block(
                [_dumps(_source_row(source)) for source in make_portable(list(self._sources))]
            ),
            "modes": _block(self._mode.lines),
        }

    def _node_row(self, node: Node, outer: Node | None, depth: int) -> Row:
        if depth > MAX_DEPTH:
            raise MalformedError(f"nodes nest more than {MAX_DEPTH} deep")
        row = {"name": node.name, "kind": node.kind} | _without_defaults(
            target=None if node.target is None else self._target(node),
            args=self._literal(list(node.args)),
            names=self._names.of(node),
            kwargs={key: self._literal(item) for key, item in node.kwargs.items()},
            writes=[self._value(value) for value in node.writes],
            after=[self._nodes[other] for other in node.after],
            forward=node.forward and self._nodes[node.forward],
            marks=sorted(node.marks),
            inner=[self._node_row(part, node, depth + 1) for part in node.inner],
            regions=list(map(self._region_row, node.regions)),
        )
        if node.result is not None:
            row["result"] = self._literal(node.result)
        around = outer or Node("", "op", mode=self._graph.mode)
        for key, encode in (
            ("scope", self._scope),
            ("source", self._source),
            ("mode", self._mode),
            ("phase", str),
        ):
            if getattr(node, key) != getattr(around, key):
                row[key] = encode(getattr(node, key))
        return row

    def _region_row(self, region: Region) -> Row:
        return _without_defaults(
            parameters=list(map(self._value, region.parameters)),
            nodes=[self._nodes[node] for node in region.nodes],
            results=self._literal(list(region.results)),
            shapes=[[self._value(value), shape] for value, shape in region.shapes.items()],
        )

    def _source(self, source: Source | None) -> int | None:
        return None if source is None else self._sources.setdefault(source, len(self._sources))

    def _target(self, node: Node) -> str:
        key = self._symbol(node.target)
        if node.kind == "function" and "parameters" not in self._symbols[key]:
            self._symbols[key]["parameters"] = [
                [p.name] if p.default is p.empty else [p.name, self._literal(p.default)]
                for p in signatures.forward_parameters(node.target)
            ]
        return key

    def _symbol(self, thing: object) -> str:
        if id(thing) not in self._keys:
            key = name = signatures.full_name(thing)
            while key in self._symbols:
                self._namesakes[name] += 1
                key = f"{name}#{self._namesakes[name] + 1}"
            self._keys[id(thing)] = thing, key
            self._symbols[key] = {
                "name": name,
                "short": signatures.short_name(thing),
            } | _without_defaults(
                path=known.path_of(thing),
                text=_text(thing),
                fields=list(getattr(thing, "_fields", ())) if isinstance(thing, type) else None,
            )
        return self._keys[id(thing)][1]

    def _value_row(self, value: Value) -> Row:
        row: Row = {"node": self._nodes[value.node]}
        if value.is_tensor:
            row |= {
                "dtype": constant_name(value.dtype),
                "shape": value.shape,
                "strides": value.strides,
            }
            row["device"] = str(value.device)
        else:
            row["sample"] = self._literal(value.sample)
        return row | _without_defaults(
            requires_grad=value.requires_grad,
            base=self._value(value.base),
            same=self._value(value.same),
            varies=value.varies.name.lower() if value.varies else None,
            dims=value.dims,
            label=value.label,
            stats=value.stats
            and {key: _statistic(number) for key, number in value.stats._asdict().items()},
            weight=self._weights.keys.get(value) if self._weights else None,
        )

    def _scope_row(self, scope: Scope) -> Row:
        return {"kind": scope.kind, "name": scope.name} | _without_defaults(
            parent=self._parent(scope), type=scope.type, source=self._source(scope.source)
        )

    def _parent(self, scope: Scope) -> object:
        """From the outermost in, since a recursive program's scopes are as deep as its stack."""
        chain = [scope.parent]
        while (link := chain[-1]) and link not in self._scope.positions:
            chain.append(link.parent)
        return list(map(self._scope, reversed(chain)))[-1]


def _mode_row(mode: Mode) -> Row:
    autocast = {device: constant_name(dtype) for device, dtype in mode.autocast}
    return _without_defaults(grad=mode.grad, inference=mode.inference, autocast=autocast)


def _source_row(source: Source) -> Row:
    return {"file": source.file, "line": source.line} | _without_defaults(span=source.span)


def _statistic(number: float | None) -> float | str | None:
    """The mean of huge finite numbers may overflow."""
    return number if number is None or math.isfinite(number) else repr(number)


def _text(thing: object) -> str:
    if callable(thing) and known.path_of(thing) and not isinstance(thing, type):
        return ""
    try:
        return without_folders(show_leaf(thing))
    except Exception:
        return f"<{type(thing).__name__}>"
