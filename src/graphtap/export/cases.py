"""The inputs that a file is verified on.

They are the examples, the user's own, and the examples with other values and sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graphtap.errors import CheckFailedError, ExportError
from graphtap.export import dataflow
from graphtap.export.dimensions import Dimensions
from graphtap.export.interface import Interface
from graphtap.export.reference import MOST_PASSES, Case, run_graph
from graphtap.graph import Value, relations
from graphtap.graph.ir import all_nodes
from graphtap.graph.signatures import name_arguments, short_name
from graphtap.graph.trees import map_tree, named_leaves, take_apart

_OTHER_SIZES: list[Callable[[int], int]] = [
    lambda n: n + 1,
    lambda n: n * 2,
    lambda n: n - 1,
    lambda n: n // 2,
]
LARGEST_TRIED, _MOST_GROWTH = 256, 4  # a size that is tried is within one of these
# Which of several equal elements these choose is not specified, and eager's choice is not the
# file's to follow.
_FREE_ON_TIES = ("sort", "topk", "kthvalue", "median", "nanmedian", "mode")


def _scaled(x: Tensor) -> Tensor:
    return x * 16 if x.dtype in (torch.float32, torch.float64) else x


def _negated(x: Tensor) -> Tensor:
    return -x if x.is_floating_point() else x


def _tied(x: Tensor) -> Tensor:
    """Rounded to five levels, of which one is 0."""
    if not x.is_floating_point():
        return x
    step = x.nan_to_num(0, 0, 0).abs().max() / 2
    return (x / step).round() * step if step else x


def _repeated(x: Tensor) -> Tensor:
    """Each element along the last dimension twice, for as many as fit."""
    return x.index_select(-1, torch.arange(x.shape[-1], device=x.device) // 2) if x.dim() else x


def _padded(x: Tensor) -> Tensor:
    """With zeros in the last third of the last dimension, like a padded mask or sequence."""
    x = x.clone()
    if x.dim():
        x[..., math.ceil(x.shape[-1] * 2 / 3) :] = 0
    return x


# An integer may be an index, so it only ever becomes 0 or one of its neighbours.
_VARIATIONS = {"scaled": _scaled, "negated": _negated}
_VARIATIONS_WITH_TIES = {"with ties": _tied, "with repeats": _repeated, "with zeros": _padded}


def example_case(interface: Interface) -> Case:
    return case_of(interface, "the example inputs", interface.examples())


def other_values(interface: Interface, case: Case) -> Iterator[Case]:
    """The case with values that may suit an arm which its own do not."""
    for vary in (_negated, _scaled, torch.ones_like, torch.zeros_like, _rising):
        yield case_of(interface, case.name, [vary(x) for x in case.tensors])


def _rising(x: Tensor) -> Tensor:
    steps = torch.linspace(-1, 1, x.numel(), device=x.device).view(x.shape)
    return steps.to(x.dtype) if x.is_floating_point() else x


def sizes_of(interface: Interface, case: Case) -> dict[str, int]:
    """Those of the dimensions that have names."""
    inputs = zip(interface.inputs.values(), case.tensors)
    return {name: size for value, x in inputs for name, size in zip(value.dims, x.shape) if name}


def with_sizes(interface: Interface, case: Case, changed: dict[str, int]) -> Case | None:
    """The case, repeated or cut. There is none if a relation would make a size negative."""
    before = sizes_of(interface, case)
    sizes = relations.completed(before | changed)
    if min(sizes.values()) < 0:
        return None
    new: dict[str | None, int] = {name: n for name, n in sizes.items() if n != before[name]}
    inputs = zip(interface.inputs.values(), case.tensors)
    tensors = [_repeated_to(x, [*map(new.get, value.dims)]) for value, x in inputs]
    listed = ", ".join(f"{name} = {size}" for name, size in changed.items())
    return case_of(interface, f"inputs with {listed}", tensors)


def other_sizes(interface: Interface, case: Case, numbers: Iterable[int]) -> Iterator[Case]:
    """The case with one dimension at a time near its own size, or near one of these numbers."""
    sizes = sizes_of(interface, case)
    free = {name: size for name, size in sizes.items() if not relations.is_relation(name)}
    for name, own in free.items():
        near = [n + step for n in (own, *numbers) for step in (1, -1, 0)]
        near += [own - own % n + n for n in numbers if n > 1] + [2 * own, *sizes.values()]
        largest = max(LARGEST_TRIED, _MOST_GROWTH * own)
        for size in dict.fromkeys([*(n for n in near if 0 < n <= largest), 0]):
            if size != own and (other := with_sizes(interface, case, {name: size})):
                yield other


def varied_cases(interface: Interface) -> Iterator[Case]:
    """The examples with values that they may not cover. The program may well refuse some."""
    calls = [
        call
        for node in all_nodes(interface.graph.nodes)
        for call in (node, *node.walk())
        if call.target
    ]
    is_free_on_ties = any(
        short_name(call.target) in _FREE_ON_TIES and not call.kwargs.get("stable") for call in calls
    )
    examples = interface.examples()
    for name, vary in (
        _VARIATIONS if is_free_on_ties else _VARIATIONS | _VARIATIONS_WITH_TIES
    ).items():
        tensors = [vary(x) if x.numel() and x.layout is torch.strided else x for x in examples]
        if any(
            x is not example and not torch.equal(x, example)
            for x, example in zip(tensors, examples)
        ):
            yield case_of(interface, f"the example inputs {name}", tensors)
    for tensors in interface.other_cases:
        yield case_of(interface, "the example inputs changed to take another arm", tensors)


def nudged_cases(interface: Interface, case: Case) -> Iterator[Case]:
    """The case, a few last bits away. Equal elements stay equal."""
    for steps in (-3, 5, 11):
        tensors = [
            x * (1 + steps * torch.finfo(x.dtype).eps) if x.is_floating_point() else x
            for x in case.tensors
        ]
        yield case_of(interface, case.name, tensors)


def case_of(interface: Interface, name: str, tensors: list[Tensor]) -> Case:
    known = dict(zip(interface.inputs.values(), tensors))

    def actual(leaf: object) -> Any:
        return (
            known.get(leaf, interface.graph.tensors.get(leaf, leaf.sample))
            if type(leaf) is Value
            else leaf
        )

    return Case(name, tensors, map_tree(actual, interface.graph.arguments))


def user_case(interface: Interface, name: str, given: Any) -> Case:
    """From a tuple of arguments, a dict of keyword arguments, or a lone argument."""
    args, kwargs = (
        (given, {})
        if type(given) in (tuple, list)
        else ((), given)
        if type(given) is dict
        else ((given,), {})
    )
    program = interface.graph.program
    named = (
        name_arguments(program, args, kwargs)
        if program
        else dict(zip(interface.graph.arguments, args)) | kwargs
    )
    arguments = {key: take_apart(argument) for key, argument in named.items()}
    tensors = dict(named_leaves(arguments, Tensor))
    for path, value in interface.inputs.items():
        if path not in tensors:
            raise ExportError(
                f"{name} has no tensor for {path}", remedy="Give each as a tuple of arguments."
            )
        tensor, dims = tensors[path], value.dims or [None] * len(value.shape)
        fits = all(dim or now == then for dim, now, then in zip(dims, tensor.shape, value.shape))
        if not fits or (tensor.dim(), tensor.dtype) != (len(value.shape), value.dtype):
            cause = (
                f"{path} in {name} is {tensor.dtype}{list(tensor.shape)}, not "
                f"{value.dtype}{list(value.shape)}"
            )
            raise ExportError(cause, remedy="For other sizes, capture with dynamic=.")
    return Case(name, [tensors[path].detach() for path in interface.inputs], arguments)


def case_at(
    interface: Interface,
    dimensions: Dimensions,
    sizes: dict[object, int],
    on_any_path: bool = False,
) -> Case | None:
    """The examples, repeated or cut to these sizes.

    There are none if a call refuses them, or if the program takes another path.
    """
    changed = [
        f"{dimensions.names[s]} = {n}" for s, n in sizes.items() if n != dimensions.examples[s]
    ]
    try:
        tensors = [
            _resized(example, shape, sizes)
            for example, shape in zip(interface.examples(), dimensions.shapes)
        ]
        case = case_of(interface, f"inputs with {', '.join(changed[:4])}", tensors)
        run_graph(interface, case, most_passes=MOST_PASSES)
    except CheckFailedError:
        return case if on_any_path else None
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None
    return case


def resized_case(interface: Interface, dimensions: Dimensions) -> Case | None:
    """The examples at other sizes that both the file and the graph allow."""
    symbols = dict(dimensions.examples)
    # Dimensions that are equal in the examples move together, since the program may rely on that
    # unawares.
    best = None
    for size in dict.fromkeys(dimensions.examples.values()):
        equals = [symbol for symbol, example in dimensions.examples.items() if example == size]
        for change in _OTHER_SIZES:
            tried = symbols | dict.fromkeys(equals, change(size))
            if dimensions.allows(tried) and (case := case_at(interface, dimensions, tried)):
                best, symbols = case, tried
                break
    return best


def tested_for_zero(interface: Interface) -> set[str]:
    """The names of the dimensions that send the program down another path when they are 0."""
    if not any(node.kind == "check" for node in dataflow.calls_of(interface.graph.nodes)):
        return set()
    example, found = example_case(interface), set()
    for name in sizes_of(interface, example):
        try:
            if case := with_sizes(interface, example, {name: 0}):
                run_graph(interface, case)
        except CheckFailedError:
            found.add(name)
        except Exception:  # then the program has no answer that the file could differ from
            continue
    return found


def _resized(tensor: Tensor, shape: Sequence[Any], sizes: dict[Any, int]) -> Tensor:
    wanted = [None if type(size) is int else int(size.xreplace(sizes)) for size in shape]
    return _repeated_to(tensor, wanted[: tensor.dim()])


def _repeated_to(tensor: Tensor, shape: Sequence[int | None]) -> Tensor:
    for dim, size in enumerate(shape):
        if size is not None and tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
        elif size is not None:
            tensor = tensor.new_ones(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])
    return tensor
