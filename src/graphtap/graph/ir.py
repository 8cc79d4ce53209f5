"""The records that make up a graph."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, get_args

import torch

from graphtap.errors import GraphtapError, UnknownNameError
from graphtap.graph import printer, signatures, trees
from graphtap.graph.modes import Mode

Kind = Literal[
    "input",
    "parameter",
    "constant",
    "op",
    "extension",
    "function",
    "check",
    "cond",
    "loop",
    "output",
]
Phase = Literal["forward", "backward", "optimizer"]
Mark = Literal[
    "opaque",  # `inner` does not explain the call, so it has to be made again
    "random",  # draws from a generator
    "irreversible",  # changes something outside that cannot be put back
    "escape",  # memory leaves or enters our sight here
    "unpacked",  # later nodes read values from `inner`, as backward does
    "failed",  # raised the exception that ended the program
]


class Source(NamedTuple):
    """A place in the user's code.

    `span` is the expression's last line, first column and last column.
    """

    file: str
    line: int
    span: tuple[int, int, int] | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Stats(NamedTuple):
    """What a tensor held.

    The first four describe its finite elements, and are None if it has none.
    """

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nans: int
    positive_infinities: int
    negative_infinities: int


class Varies(IntEnum):
    """What a tensor's shape, or a number's value, depends on."""

    NEVER = 0
    WITH_INPUTS = 1  # the sizes of dynamic inputs, and numbers passed in
    WITH_DATA = 2  # what tensors hold
    FREELY = 3  # it came from an extension, so even its rank and dtype are unknown


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor at one moment or, when `dtype` is None, a number or other Python object."""

    node: Node  # the top-level node that made it
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None  # None when the layout has none: sparse, nested
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    requires_grad: bool = False
    base: Value | None = None  # the first value on the same memory, if this is not it
    # The first value of this very tensor object, if a call handed it back.
    same: Value | None = None
    varies: Varies = Varies.NEVER
    # For a dynamic input, a name for each dimension that may change.
    dims: tuple[str | None, ...] = ()
    sample: Any = None  # what a number was when recorded
    label: str = ""  # what the user would call it: "dense.weight.grad", "dense.weight.exp_avg"
    stats: Stats | None = None

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not None

    @property
    def first(self) -> Value:
        """The first value of this tensor object, which may be this one."""
        return self.same or self

    @property
    def written_as(self) -> Value:
        """The value that was changed in place to give this one, at any remove; or this one."""
        written = (value for value in self.node.writes if value.first is self.first)
        return next((value.written_as for value in written if value is not self), self)

    @property
    def root(self) -> Value:
        """The first value on this memory, which may be this one."""
        return self.base or self

    @property
    def name(self) -> str:
        outputs = self.node.outputs
        if self in outputs:
            return (
                self.node.name if len(outputs) == 1 else f"{self.node.name}[{outputs.index(self)}]"
            )
        for region in self.node.regions:
            if self in region.parameters:
                return f"{self.node.name}:{region.parameters.index(self)}"
        return f"{self.node.name}/{[v for op in self.node.walk() for v in op.outputs].index(self)}"

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(eq=False, slots=True)
class Scope:
    """One call of a module or of a Python function. Calling it again makes another scope."""

    kind: Literal["module", "function"]
    name: str  # the module's path, or the function's qualified name
    parent: Scope | None = field(repr=False)
    type: str = ""  # the module's class
    source: Source | None = None  # where it was called
    # For a leaf module, its whole call, with the module as the target.
    call: Node | None = field(default=None, repr=False)

    @property
    def module(self) -> str:
        return next((scope.name for scope in outward(self) if scope.kind == "module"), "")


def outward(scope: Scope | None) -> Iterator[Scope]:
    """The scope and those around it, from the innermost."""
    while scope:
        yield scope
        scope = scope.parent


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A call as the user wrote it. `inner` is what it ran, at the recorded sizes only.

    `args`, `kwargs` and `result` are trees with `Value`s among their leaves. The `inner` of a
    function node holds the calls of its forward, which have `inner`s of their own. Python data that
    a call turned into a tensor is a constant node in its `inner`.
    """

    name: str
    kind: Kind
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)
    result: Any = None
    outputs: tuple[Value, ...] = ()  # the values in `result`
    writes: tuple[Value, ...] = ()  # values from earlier nodes whose memory it changes
    # The latest writes to the memory that it reads, where no argument says so.
    after: tuple[Node, ...] = ()
    inner: tuple[Node, ...] = ()
    scope: Scope | None = None
    source: Source | None = None
    phase: Phase = "forward"
    mode: Mode = Mode()  # noqa: RUF009 (immutable)
    marks: frozenset[Mark] = frozenset()
    forward: Node | None = None  # of a backward node: the node that it differentiates
    # The names of the positional arguments, where the target does not tell.
    names: tuple[str, ...] | None = None
    regions: tuple[Region, ...] = ()  # the two arms of a cond, or the body of a loop

    @property
    def module(self) -> str:
        return self.scope.module if self.scope else ""

    @property
    def arguments(self) -> dict[str, Any]:
        return signatures.bind(self)

    @property
    def inputs(self) -> list[Value]:
        return trees.leaves((self.args, self.kwargs), Value)

    def walk(self) -> Iterator[Node]:
        """Every node inside this one, at any depth, in the order they began."""
        for node in self.inner:
            yield node
            yield from node.walk()

    def __repr__(self) -> str:
        return printer.show_node(self)


@dataclass(eq=False, slots=True)
class Region:
    """Nodes that run under a condition, or again and again.

    They may use any value from before their owner, which lists those in its last argument. What
    they make is seen outside only through `results`. A result is a Value, a number, or None where
    nothing will read it.

    `cond(predicate, captured)` gives the results of its first region if the predicate is true, and
    those of its second if not. `loop(predicate, initial, captured)` runs its region for as long as
    the predicate is true. The region's parameters start as `initial`, and its results are the next
    predicate and then the next parameters. The loop gives the last parameters.
    """

    nodes: list[Node] = field(default_factory=list)
    parameters: tuple[Value, ...] = ()
    results: tuple[Any, ...] = ()
    # The shapes that tensors from outside had when it was recorded, where they had others.
    shapes: dict[Value, tuple[int, ...]] = field(default_factory=dict)


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each followed by those in its regions."""
    for node in nodes:
        yield node
        for region in node.regions:
            yield from all_nodes(region.nodes)


def values_made(node: Node) -> list[Value]:
    """By the node, and by those inside it."""
    return [value for call in (node, *node.walk()) for value in call.outputs]


def values_used(node: Node) -> list[Value]:
    return [value for call in (node, *node.walk()) for value in call.inputs]


@dataclass(eq=False, repr=False)
class Graph:
    """What a program did to tensors, in order."""

    nodes: list[Node] = field(default_factory=list)
    name: str = ""
    mode: Mode = field(default_factory=Mode)  # in force when the program began
    # The tensors of parameters, constants and example inputs.
    tensors: dict[Value, Any] = field(default_factory=dict)
    # The program's, with Values in place of tensors.
    arguments: dict[str, Any] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()  # those of the arguments that were passed by name
    program: Callable[..., Any] | None = None
    result: object = None  # what the program returned
    complete: bool = True  # False if recording stopped at the limit

    @property
    def inputs(self) -> list[Value]:
        return [node.outputs[0] for node in self.nodes if node.kind == "input"]

    @property
    def has_regions(self) -> bool:
        return any(node.regions for node in self.nodes)

    @property
    def output(self) -> Any:
        """The program's result, with Values in place of tensors."""
        return self.nodes[-1].args[0] if self.nodes and self.nodes[-1].kind == "output" else None

    def find(
        self,
        *,
        kind: Kind | None = None,
        target: object = None,
        module: str | None = None,
        phase: Phase | None = None,
    ) -> list[Node]:
        """The nodes that match all that is given. `module` may hold `*`; `target` may be a name."""
        for what, given, choices in (
            ("kind", kind, get_args(Kind)),
            ("phase", phase, get_args(Phase)),
        ):
            if given not in (None, *choices):
                raise GraphtapError(
                    f"there is no {what} {given!r}", remedy=f"Use one of {', '.join(choices)}."
                )
        return [
            node
            for node in all_nodes(self.nodes)
            if kind in (None, node.kind)
            and phase in (None, node.phase)
            and (target is None or signatures.is_target(node.target, target))
            and (module is None or fnmatchcase(node.module, module))
        ]

    __iter__ = None  # or Python would ask for the nodes named 0, 1, 2

    def __getitem__(self, name: str) -> Node:
        for node in all_nodes(self.nodes):
            if node.name == name:
                return node
        raise unknown_name(name, (node.name for node in all_nodes(self.nodes)))

    def __str__(self) -> str:
        return printer.show_graph(self)

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self.nodes)} nodes>"


def unknown_name(name: str, known: Iterable[str]) -> UnknownNameError:
    nearest = difflib.get_close_matches(str(name), list(dict.fromkeys(known)), n=4, cutoff=0.4)
    remedy = (
        f"Did you mean {', '.join(map(repr, nearest))}?"
        if nearest
        else "Print the graph to see its names."
    )
    return UnknownNameError(f"nothing in the graph is named {name!r}", remedy=remedy)
