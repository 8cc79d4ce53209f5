"""What a recorder tells those who record with it: the monitor, `profile` and interventions."""

import types
from collections.abc import Callable

from torch import Size, Tensor

from graphtap.graph import Node, Value
from graphtap.graph.op_facts import Op


class Observer:
    """Hears of what is recorded, with the real objects at hand.

    Nothing that it does is recorded.
    """

    follows = False  # whether it can tell what the program does with a number
    follows_arrays = False  # and with a numpy array
    replays = False  # whether the graph is recorded to take the program's place

    def arguments(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """A call is about to be recorded."""

    def calling(self, target: object) -> None:
        """It is a call of one of torch's functions, or of an extension's."""

    def outside(self, tensor: Tensor) -> None:
        """The program uses a tensor that no recorded call made."""

    def writes(self, tensor: Tensor) -> None:
        """An op is about to write it."""

    def recorded(self, node: Node, result: object) -> None:
        """A node is complete."""

    def returned(self, path: str, result: object) -> None:
        """A module's call is complete."""

    def answered(self, target: object) -> None:
        """A call was accounted for, with or without a node."""

    def follow(self, value: Value, target: object) -> object:
        """A number is about to reach the program.

        Return what it gets instead, or None to have it checked.
        """

    def follows_node(self, read: Node, step: object) -> bool:
        """The program has read a tensor's `grad_fn`. Whether the observer sees to what follows."""
        return False

    def transforming(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """A call under a torch.func transform is about to fix these arguments in its ops."""

    def fixes(self, *things: object) -> None:
        """The graph holds only for these very values."""

    def takes_apart(self, thing: object) -> None:
        """Code that is not watched is about to copy it, and every object that it holds."""

    def shape_of_subclass(self, tensor: Tensor) -> Size:
        """The program depends on the metadata of a tensor subclass. Return its shape."""
        return tensor.shape

    def enters_kernel(self, op: Op) -> None:
        """The next Python function to run is this custom op's kernel."""

    def left_kernel(self, op: Op) -> None:
        """It has returned, or raised."""

    def differentiating(
        self, target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> bool | Callable[[], None]:
        """The program is about to run the autograd engine. True has its ops recorded.

        False makes that one node, with nothing inside. An observer that has begun such a node
        itself gives the function that finishes it.
        """
        return True

    def differentiated(self) -> None:
        """It has."""

    def trusts(self, function: Callable[..., object]) -> None:
        """The recorder is about to run this function of torch's for the program."""

    def called_back(self, function: types.FunctionType, node: Node | None) -> None:
        """The user's Python ran inside a call."""

    def unexplained(self, cause: str) -> None:
        """Something happened that the graph does not capture."""

    def stopped(self) -> None:
        """Nothing more is recorded, though the program goes on."""
