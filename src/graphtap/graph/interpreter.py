"""The one way to go through a graph's calls, whether to make them, or to write or lower them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Generic, TypeVar

from torch._ops import OpOverload

from graphtap.graph.ir import Node, Value
from graphtap.graph.modes import Mode
from graphtap.graph.trees import leaves

T = TypeVar("T")


def is_unpacked(node: Node) -> bool:
    """Its inner values are read later, so calling it would not give all that is needed."""
    return "unpacked" in node.marks


def is_bare_op(node: Node) -> bool:
    """Whether C++ ran it, inside a call or outside any."""
    return isinstance(node.target, OpOverload) and not node.inner


def mode_to_call_in(node: Node) -> Mode:
    """A bare op has been through autocast already, which may have chosen to leave it alone."""
    return node.mode._replace(autocast=()) if node.mode.autocast and is_bare_op(node) else node.mode


def calls_in(nodes: Iterable[Node], opens: Callable[[Node], bool] = is_unpacked) -> Iterator[Node]:
    """The calls among the nodes, with the inner ones in place of each that `opens`.

    A call that raised stays closed, since only calling it can raise again.
    """
    for node in nodes:
        if "failed" not in node.marks and opens(node):
            yield from calls_in(node.inner, opens)
        elif node.target is not None:
            yield node


def successful_calls(nodes: Iterable[Node]) -> Iterator[Node]:
    """The calls that give a graph's values."""
    return (call for call in calls_in(nodes) if "failed" not in call.marks)


class Interpreter(ABC, Generic[T]):
    """Gives each Value a T: a tensor, an fx node, a step of a routine."""

    def __init__(self, env: dict[Value, T]) -> None:
        self.env = env

    def calls(self, nodes: Iterable[Node]) -> Iterable[Node]:
        return successful_calls(nodes)

    def run(self, nodes: Iterable[Node]) -> None:
        for node in self.calls(nodes):
            self.call(node)

    @abstractmethod
    def call(self, node: Node) -> None:
        """Make the call, and `bind` what it gives to `node.result`."""

    def bind(self, template: object, result: T) -> None:
        """`template` is a Value, or nested containers with Values in them."""
        if type(template) is Value:
            self.store(template, result)
        elif isinstance(template, tuple | list | dict):
            self.require_length(result, template)
            parts = template.items() if isinstance(template, dict) else enumerate(template)
            for key, part in parts:
                if leaves(part, Value):
                    self.bind(part, self.item(result, key))

    def store(self, value: Value, result: T) -> None:
        self.env[value] = result

    @abstractmethod
    def item(self, result: T, key: object) -> T:
        """`result[key]`."""

    @abstractmethod
    def require_length(self, result: T, template: Sized) -> None:
        """At other sizes a call, such as `split`, may give another number of results."""
