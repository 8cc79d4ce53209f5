"""Has an exported program take by keyword what the captured program was given by keyword."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from graphtap.export.interface import Interface, identifiers

T = TypeVar("T")


def split(
    inputs: Sequence[T], interface: Interface, keywords: tuple[str, ...]
) -> tuple[tuple[T, ...], dict[str, T]]:
    """The file's inputs as args and kwargs."""
    by_name = [path.partition(".")[0] in keywords for path in interface.inputs]
    first = by_name.index(True) if any(by_name) else len(inputs)
    names = identifiers(interface.inputs, ["self"])
    return tuple(inputs[:first]), dict(zip(names[first:], inputs[first:]))


def take(exported: ExportedProgram, interface: Interface, keywords: tuple[str, ...]) -> None:
    """Changes a program that takes all its inputs by position."""
    call = exported.module_call_graph[0].signature
    assert call is not None
    examples = split(exported.example_inputs[0], interface, keywords)
    call.in_spec = pytree.tree_structure(examples)
    exported.example_inputs = examples
