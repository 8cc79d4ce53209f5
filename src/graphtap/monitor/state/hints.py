"""Which sizes, numbers and objects to treat as varying: what the user said, and what earlier calls
showed.
"""

import difflib
import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from graphtap.errors import GraphtapError
from graphtap.graph import relations
from graphtap.graph.trees import named_leaves, take_apart

Dims = tuple[str | None, ...]


@dataclass
class Hints:
    dynamic: object = None  # None, a bool, or for each argument the names of its dimensions
    # Paths of numbers and objects that were seen to change.
    varying: set[str] = field(default_factory=set)
    # For a tensor's path, the dimensions that were seen to change.
    sizes: dict[str, set[int]] = field(default_factory=dict)
    # The first size of each tensor that was seen to change in another. It is taken for the batch's.
    batch_sizes: set[int] = field(default_factory=set)
    # The calls serve requests, so ids and masks are sure to change their sizes.
    is_serving: bool = False
    open_sizes: set[int] = field(default_factory=set)  # that open dimensions had, while serving
    # Results need autograd, so torch.autograd.grad is a call like any other.
    keeps_autograd: bool = False
    calls_backward: bool = False  # it is one call, unless `fixed_sizes`: see backward_call.py
    has_warned: bool = False  # torch or numpy warned in an earlier recording
    fixed_sizes: bool = False  # the program cannot be replayed unless its sizes are fixed

    def __post_init__(self) -> None:
        if self.dynamic is None or isinstance(self.dynamic, bool):
            return
        remedy = (
            "Give True, False, None, or names by argument, such as {'x': "
            "['batch', None]} or {'x': {0: 'batch'}}."
        )
        by_path = dict(_by_path(self.dynamic)) if isinstance(self.dynamic, Mapping) else None
        if by_path is None or not all(map(_is_naming, by_path.values())):
            raise GraphtapError(f"dynamic={self.dynamic!r} is not understood", remedy=remedy)
        self.dynamic = by_path

    def check_names(self, arguments: Sequence[str]) -> None:
        for path in self.dynamic if isinstance(self.dynamic, Mapping) else ():
            if not fnmatch.filter(arguments, str(path).partition(".")[0]):
                cause = (
                    f"dynamic= names {path!r}, but the arguments are "
                    f"{', '.join(arguments) or 'none'}"
                )
                raise GraphtapError(cause, remedy="Use one of their names.")

    def check_paths(self, arguments: Mapping[str, object]) -> None:
        """A capture sees one call only, so each name has to be that of a tensor which
        is there now.
        """
        self.check_names(list(arguments))
        paths = dict(named_leaves(take_apart(dict(arguments)), Tensor))
        for path in self.dynamic if isinstance(self.dynamic, Mapping) else ():
            if not fnmatch.filter(paths, path):
                nearest = difflib.get_close_matches(path, paths, n=4, cutoff=0)
                remedy = (
                    f"Did you mean {', '.join(map(repr, nearest))}?" if nearest else "Leave it out."
                )
                raise GraphtapError(
                    f"dynamic= names {path!r}, which is no tensor among the arguments",
                    remedy=remedy,
                )
        if isinstance(self.dynamic, Mapping):
            self._check_relations(paths)

    def _check_relations(self, tensors: Mapping[str, Tensor]) -> None:
        named = [
            (path, name, tensor.shape[dim])
            for path, tensor in tensors.items()
            for dim, name in enumerate(self.dims(path, tensor.dim(), is_argument=True))
            if name
        ]
        sizes = {name: size for _, name, size in named}
        for path, name, size in named:
            if relations.is_relation(name):
                _check_relation(path, name, size, sizes)

    def _names_for(self, path: str) -> Any:
        """A path's own entry comes before any pattern, and an earlier pattern before a later."""
        given = self.dynamic if isinstance(self.dynamic, Mapping) else {}
        patterns = (key for key in given if fnmatch.fnmatchcase(path, key))
        return given.get(path if path in given else next(patterns, None))

    def follows(self, path: str, is_argument: bool) -> bool:
        """Whether the number at `path` is an input rather than a constant."""
        return self.dynamic is not False and (
            path in self.varying or (is_argument and self.dynamic is True)
        )

    def expect_sizes(self, path: str, argument: Tensor) -> None:
        """Opens the dimensions that are likely to change. Each right guess spares a recording."""
        likely = set()
        if argument.dim() > 1 and argument.shape[0] in self.batch_sizes:
            likely.add(0)
        if self.is_serving and self.dynamic is None:
            holds_ids = not (argument.is_floating_point() or argument.is_complex())
            for dim, size in enumerate(argument.shape):
                # As in a KV cache, which is as long as the ids before it.
                if holds_ids or (argument.dim() > 2 and size in self.open_sizes):
                    likely.add(dim)
            self.open_sizes.update(argument.shape[dim] for dim in likely)
        if likely:
            self.sizes.setdefault(path, set()).update(likely)

    def dims(self, path: str, rank: int, is_argument: bool) -> Dims:
        """A name for each dimension of the tensor at `path` that may change, or () if none does."""
        if self.dynamic is False or self.fixed_sizes:
            return ()
        name = dotted(path)
        free = range(rank) if is_argument and self.dynamic is True else self.sizes.get(path, ())
        names = {dim: f"{name.replace('.', '_')}_{dim}" for dim in free}
        if (given := self._names_for(name)) is not None:
            for dim, label in given.items() if isinstance(given, Mapping) else enumerate(given):
                if not -rank <= dim < rank:
                    raise GraphtapError(
                        f"dynamic= names dimension {dim} of {name}, which has only {rank}"
                    )
                if label:
                    names[dim % rank] = label
        return tuple(map(names.get, range(rank))) if any(dim < rank for dim in names) else ()


def _check_relation(path: str, relation: str, size: int, sizes: Mapping[str, int]) -> None:
    said = f"dynamic= gives {path} the size {relation!r}"
    try:
        computed = relations.size_of(relation, sizes)
    except KeyError as error:
        remedy = "Give that name to a dimension of another input."
        raise GraphtapError(f"{said}, but none is named {error}", remedy=remedy) from None
    except ValueError:
        remedy = "Write it with names, whole numbers, +, -, * and //."
        raise GraphtapError(f"{said}, which is not understood", remedy=remedy) from None
    if computed != size:
        raise GraphtapError(f"{said}, which is {computed}, but the example has {size}")


def dotted(path: str) -> str:
    """`cache.layers[0].keys` as a graph names it: `cache.layers.0.keys`."""
    return path.replace("['", ".").replace("']", "").replace("[", ".").replace("]", "")


def _by_path(tree: Any, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Names may be nested as the arguments are: {"batch": {"ids": names}} is
    {"batch.ids": names}.
    """
    for key, names in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        path = prefix + dotted(str(key).replace('"', "'"))
        parts = (
            names.values()
            if isinstance(names, Mapping)
            else names
            if isinstance(names, list | tuple)
            else ()
        )
        if any(isinstance(part, Mapping | list | tuple) for part in parts):
            yield from _by_path(names, f"{path}.")
        elif names is not None or not prefix:
            yield path, names


def _is_naming(names: object) -> bool:
    if isinstance(names, Mapping):
        return all(type(dim) is int and isinstance(name, str | None) for dim, name in names.items())
    return isinstance(names, list | tuple) and all(isinstance(name, str | None) for name in names)
