"""The inputs that a file is verified on: the examples, the user's own, and the examples at other sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphtap.errors import CheckFailedError, ExportError
from graphtap.formats.export.dimensions import Dimensions
from graphtap.formats.export.interface import Interface
from graphtap.formats.export.reference import Case, run_graph
from graphtap.graph import Value
from graphtap.graph.signatures import name_arguments
from graphtap.graph.trees import map_tree, named_leaves, take_apart

_OTHER_SIZES: list[Callable[[int], int]] = [lambda n: n + 1, lambda n: n * 2, lambda n: n - 1, lambda n: n // 2]


def case_of(interface: Interface, name: str, tensors: list[Tensor]) -> Case:
    known = dict(zip(interface.inputs.values(), tensors))

    def actual(leaf: Any) -> Any:
        return known.get(leaf, interface.graph.tensors.get(leaf, leaf.sample)) if type(leaf) is Value else leaf

    return Case(name, tensors, map_tree(actual, interface.graph.arguments))


def user_case(interface: Interface, name: str, given: Any) -> Case:
    """From a tuple of arguments, a dict of keyword arguments, or a lone argument."""
    args, kwargs = (
        (given, {}) if type(given) in (tuple, list) else ((), given) if type(given) is dict else ((given,), {})
    )
    program = interface.graph.program
    named = name_arguments(program, args, kwargs) if program else dict(zip(interface.graph.arguments, args)) | kwargs
    arguments = {key: take_apart(argument) for key, argument in named.items()}
    tensors = dict(named_leaves(arguments, Tensor))
    for path, value in interface.inputs.items():
        if path not in tensors:
            raise ExportError(f"{name} has no tensor for {path}", remedy="Give each as a tuple of arguments.")
        tensor, dims = tensors[path], value.dims or [None] * len(value.shape)
        fits = all(dim or now == then for dim, now, then in zip(dims, tensor.shape, value.shape))
        if not fits or (tensor.dim(), tensor.dtype) != (len(value.shape), value.dtype):
            cause = f"{path} in {name} is {tensor.dtype}{list(tensor.shape)}, not {value.dtype}{list(value.shape)}"
            raise ExportError(cause, remedy="For other sizes, capture with dynamic=.")
    return Case(name, [tensors[path].detach() for path in interface.inputs], arguments)


def resized_case(interface: Interface, dimensions: Dimensions) -> Case | None:
    """The examples, repeated or cut to other sizes that both the file and the graph allow."""
    examples, shapes, symbols = interface.examples(), dimensions.shapes, dict(dimensions.examples)

    def fits(sizes: dict[Any, int]) -> Case | None:
        if not dimensions.allows(sizes):
            return None
        changed = [f"{dimensions.names[s]} = {n}" for s, n in sizes.items() if n != dimensions.examples[s]]
        try:
            tensors = [_resized(example, shape, sizes) for example, shape in zip(examples, shapes)]
            case = case_of(interface, f"inputs with {', '.join(changed[:4])}", tensors)
            run_graph(interface, case)
        except (CheckFailedError, RuntimeError, IndexError, ValueError, TypeError):
            return None
        return case

    # Dimensions that are equal in the examples move together, since the program may rely on that unawares.
    best = None
    for size in dict.fromkeys(dimensions.examples.values()):
        equals = [symbol for symbol, example in dimensions.examples.items() if example == size]
        for change in _OTHER_SIZES:
            if case := fits(tried := symbols | dict.fromkeys(equals, change(size))):
                best, symbols = case, tried
                break
    return best


def _resized(tensor: Tensor, shape: Sequence[Any], sizes: dict[Any, int]) -> Tensor:
    for dim, size in enumerate(shape[: tensor.dim()]):
        if type(size) is not int:
            tensor = tensor.index_select(dim, torch.arange(int(size.xreplace(sizes))) % tensor.shape[dim])
    return tensor
