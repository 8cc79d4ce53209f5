"""The targets of nodes that stand for no call of the user's."""

from dataclasses import dataclass, field
from inspect import Parameter
from typing import NoReturn

from torch import Tensor

from graphtap.errors import CheckFailedError, GraphtapError


@dataclass(eq=False, repr=False)
class Unbound:
    """In a loaded graph, a function, class or object of which the file has only a description."""

    key: str
    name: str
    short: str
    text: str = ""
    parameters: list[Parameter] = field(default_factory=list)  # of a Function's forward

    @property
    def __name__(self) -> str:
        return self.short

    def __repr__(self) -> str:
        return self.text


def expect(value: object, expected: object, error: str = "") -> None:
    """The target of every check node. `error` is what the program raises where the check fails.

    Floats are compared as text, which tells -0.0 from 0.0 and NaN from nothing.
    """
    if type(value) is not type(expected) or repr(value) != repr(expected):
        if error:
            raise CheckFailedError(f"the program raises {error}")
        cause = (
            f"the program depended on a value that was {expected!r:.60} "
            f"when recorded, and is now {value!r:.60}"
        )
        raise CheckFailedError(cause, remedy="Capture it again on these inputs.")


def cond(predicate: object, captured: object) -> NoReturn:
    """The target of every cond node, whose regions say what it does."""
    raise GraphtapError("a cond cannot be called without its regions")


def loop(predicate: object, initial: object, captured: object) -> NoReturn:
    """The target of every loop node, whose region says what it does."""
    raise GraphtapError("a loop cannot be called without its region")


def set_data(tensor: Tensor, data: Tensor) -> Tensor:
    """`tensor.data = data`, after which the tensor is another value."""
    tensor.data = data
    return tensor


def unseen(event: str) -> None:
    """Marks something that does nothing to the graph's tensors.

    Examples are a wait for a device, and work for another thread.
    """
