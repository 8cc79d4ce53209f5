"""A segment as text: a key, which segments share if one plan can serve them, and a job, from which
any process can compile that plan.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from graphtap.backends.plan_cache import environment
from graphtap.backends.plan_cache.codec import (
    NAMESPACES,
    Json,
    NotPortableError,
    decode,
    encode,
    storage_bytes,
)
from graphtap.graph import Mode, Node, Scope, Source, Value, Varies
from graphtap.graph.trees import leaves
from graphtap.lowering import Segment, scalars
from graphtap.lowering.calls import calls_to_lower
from graphtap.lowering.lowered import is_ordinary, needs_symbols
from graphtap.monitor.state.patches import callees_of
from graphtap.runtime import cores


def key_of(
    segment: Segment, examples: Sequence[object], frozen: Collection[int], *, exact: bool = False
) -> str:
    """It leaves out names, and the sizes and numbers that vary: a plan tests those itself.

    But a plan's order of summation may depend on the sizes that it was compiled for. An `exact` key
    holds them too, so that its plan gives the same bits whatever the cache has seen before.
    """
    writer = _Writer(segment, with_examples=exact, with_names=False)
    return hashlib.sha256(writer.write(examples, frozen).encode()).hexdigest()[:40]


def job_of(segment: Segment, examples: Sequence[object], frozen: Collection[int]) -> str:
    return _Writer(segment, with_examples=True, with_names=True).write(examples, frozen)


class _Writer:
    def __init__(self, segment: Segment, *, with_examples: bool, with_names: bool) -> None:
        self._segment, self._with_examples, self._with_names = segment, with_examples, with_names
        # Then calls are lowered by making them again, and not from the ops that they ran.
        self._is_symbolic = needs_symbols(segment)
        self._has_writes = any(op.writes for node in segment.nodes for op in (node, *node.walk()))
        self._numbers: dict[Value, int] = {}
        self._objects: dict[Value, int] = {}  # by the first value of each
        self._values: list[Json] = []
        self._targets: dict[object, int] = {}
        self._dimensions: dict[str, str] = {"": ""}
        self._storages: dict[int, int] = {}

    def write(self, examples: Sequence[object], frozen: Collection[int]) -> str:
        segment = self._segment
        document = {
            "inputs": [self._input(*pair) for pair in zip(segment.inputs, examples, strict=True)],
            "calls": [self._call(call) for call in calls_to_lower(segment.nodes)],
            "outputs": [self._number(value) for value in segment.outputs],
            "values": self._values,
            "targets": [[encode(target), _callees(target)] for target in self._targets],
            "autocast": encode(segment.mode.autocast),
            "differentiated": segment.differentiated,
            "frozen": sorted(frozen),
            "settings": encode(environment.settings()),
            "versions": encode(environment.versions()),
            "threads": cores.thread_count() if self._with_examples else None,
        }
        return json.dumps(document, separators=(",", ":"), check_circular=False)

    def _input(self, value: Value, example: object) -> Json:
        name = value.name if self._with_names else ""
        if not isinstance(example, Tensor):
            shown = example if self._with_examples else type(example)
            return [self._number(value), name, encode(shown)]
        if not is_ordinary(example) or example.device.type != "cpu":
            raise NotPortableError("an input that is not an ordinary tensor on the CPU")
        dims = tuple(map(self._dimension, value.dims))
        shape: Sequence[int | None] = tuple(example.shape)
        strides = example.stride()
        if value.varies and not self._with_examples:
            names = dims or ("",) * len(shape)
            shape = [size if name is None else None for size, name in zip(shape, names)]
            strides = ()
        # Which inputs share memory matters only if something is written.
        memory = example.untyped_storage()._cdata if self._has_writes else id(value)
        storage = self._storages.setdefault(memory, len(self._storages))
        layout = (example.dtype, shape, strides, storage, dims, value.requires_grad)
        return [self._number(value), name, None, encode(layout)]

    def _dimension(self, name: str | None) -> str | None:
        """Names say only which sizes are equal."""
        if name is None:
            return None
        return self._dimensions.setdefault(name, f"size{len(self._dimensions)}")

    def _call(self, call: Node) -> Json:
        row: list[Json] = [
            call.kind,
            self._target(call),
            encode(call.args, self._number),
            encode(call.kwargs, self._number) if call.kwargs else None,
            self._inner(call),
            encode(call.result, self._number),
            [self._number(value) for value in call.writes],
            "random" in call.marks,
            encode(call.mode.autocast) if call.mode.autocast else None,
            call.name if self._with_names else "",
        ]
        if self._with_names:
            row += [call.module, encode(call.source)]
        return row

    def _target(self, call: Node) -> Json:
        if call.kind == "constant":
            return encode(self._segment.literals[call.result])
        return self._targets.setdefault(call.target, len(self._targets))

    def _inner(self, call: Node) -> Json:
        has_floats = any(type(number.sample) is float for number in scalars.numbers_of(call))
        if self._with_examples or not self._is_symbolic or has_floats:
            return [self._call(op) for op in call.inner]
        if any(getattr(op.target, "namespace", "aten") not in NAMESPACES for op in call.inner):
            raise NotPortableError("a custom op")
        return bool(call.inner)

    def _number(self, value: Value) -> int:
        if (number := self._numbers.get(value)) is None:
            number = self._numbers[value] = len(self._values)
            first = self._objects.setdefault(value.first, number)
            self._values.append([first, int(value.varies), *self._facts(value)])
        return number

    def _facts(self, value: Value) -> list[Json]:
        if not value.is_tensor:
            return [encode(value.sample) if self._with_examples else type(value.sample).__name__]
        if value.device is None or value.device.type != "cpu":
            raise NotPortableError("a tensor that is not on the CPU")
        if value.varies and not self._with_examples:
            return [str(value.dtype), len(value.shape)]
        return [str(value.dtype), list(value.shape), list(value.strides or ())]


def _callees(target: object) -> Json:
    """Lowering may run a function of torch's again, and a patch exists in one process only."""
    if isinstance(target, functools.partial):
        return [_callees(part) for part in (target.func, *target.args)]
    if type(target) is not FunctionType:
        return None
    if (found := callees_of(target)) is None:
        raise NotPortableError(f"a patch of what {target.__name__} calls")
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]


@dataclass
class Job:
    segment: Segment
    examples: list[object]  # their memory is never touched
    frozen: list[int]
    settings: dict[str, object]
    threads: int


def read_job(text: str) -> Job:
    return _Reader(json.loads(text)).read()


class _Reader:
    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document
        self._values: list[Value] = []
        self._literals: dict[Value, object] = {}
        self._targets = [decode(target) for target, _ in document["targets"]]
        self._unmade = Node("", "input")

    def read(self) -> Job:
        document = self._document
        if decode(document["versions"]) != environment.versions():
            raise NotPortableError("another version of graphtap or torch")
        if list(map(_callees, self._targets)) != [callees for _, callees in document["targets"]]:
            raise NotPortableError("a patch of torch")
        for row in document["values"]:
            self._add_value(*row)
        examples = self._examples()
        segment = Segment(
            nodes=[self._call(*row) for row in document["calls"]],
            inputs=[self._values[row[0]] for row in document["inputs"]],
            outputs=[self._values[number] for number in document["outputs"]],
            mode=Mode(autocast=decode(document["autocast"])),
            literals=self._literals,
            differentiated=document["differentiated"],
        )
        settings = decode(document["settings"])
        return Job(segment, examples, document["frozen"], settings, document["threads"])

    def _add_value(self, first: int, varies: int, *facts: Any) -> None:
        value = Value(self._unmade, varies=Varies(varies))
        if first != len(self._values):
            value.same = self._values[first]
        if len(facts) == 1:
            value.sample = decode(facts[0])
        else:
            value.dtype = getattr(torch, facts[0].removeprefix("torch."))
            value.shape, value.strides = tuple(facts[1]), tuple(facts[2])
            value.device = torch.device("cpu")
        self._values.append(value)

    def _examples(self) -> list[object]:
        examples: list[object] = []
        storages: dict[int, torch.UntypedStorage] = {}
        for number, name, given, *layout in self._document["inputs"]:
            value = self._values[number]
            value.node = Node(name, "input", outputs=(value,))
            if not layout:
                examples.append(decode(given))
                continue
            dtype, shape, strides, memory, value.dims, value.requires_grad = decode(layout[0])
            if memory not in storages:
                storages[memory] = torch.UntypedStorage(storage_bytes(shape, strides, dtype))
            with torch.inference_mode(False):
                empty = torch.empty(0, dtype=dtype, device="cpu")
                examples.append(empty.set_(storages[memory], 0, shape, strides))
        return examples

    def _call(self, kind: Any, target: Any, *rest: Any) -> Node:
        args, kwargs, inner, result, writes, is_random, autocast, name, module, source = rest
        value_at = self._values.__getitem__
        call = Node(
            name,
            kind,
            args=decode(args, value_at),
            kwargs=decode(kwargs, value_at) or {},
            result=decode(result, value_at),
            writes=tuple(map(value_at, writes)),
            inner=tuple(self._call(*row) for row in inner),
            scope=Scope("module", module, None),
            source=Source(*decode(source)) if source else None,
            mode=Mode(autocast=decode(autocast) or ()),
            marks=frozenset(["random"] if is_random else []),
        )
        if kind == "constant":
            self._literals[call.result] = decode(target)
        else:
            call.target = self._targets[target]
        call.outputs = tuple(leaves(call.result, Value))
        for op in (*call.inner, call):
            for value in op.outputs:
                value.node = call
        return call
