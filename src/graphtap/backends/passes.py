"""Runs a user's passes over an ATen module, and works out the metadata of the nodes they change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from graphtap.errors import GraphtapError
from graphtap.graph.trees import leaves
from graphtap.lowering.layouts import Layouts, same_layout
from graphtap.lowering.lowered import undisturbed
from graphtap.runtime.interrupts import interrupts
from graphtap.signals import reraise_interrupt

if TYPE_CHECKING:
    from torch import fx

Pass = Callable[["fx.GraphModule"], object]


def as_passes(passes: Any, backend: object, level: str) -> tuple[Pass, ...]:
    """What the user gave as `passes`, if it can be used."""
    found = tuple(passes) if isinstance(passes, Iterable) else (None,)
    if not all(map(callable, found)):
        raise TypeError(
            f"passes= takes a list of functions of a GraphModule, not {passes!r:.60}. "
            "Write passes=[function]."
        )
    if found and (backend == "reference" or level != "aten"):
        setting = "backend='reference'" if backend == "reference" else f"level={level!r}"
        raise GraphtapError(
            f"passes take graphs of ATen ops, and with {setting} there are none",
            remedy="Leave out one or the other.",
        )
    return found


def run_passes(module: fx.GraphModule, passes: Sequence[Pass]) -> fx.GraphModule:
    for function in passes:
        try:
            module = _run_pass(module, function)
        except Exception as error:
            reraise_interrupt(error)
            name = getattr(function, "__name__", type(function).__name__)
            raise GraphtapError(f"the pass {name} failed with {error!r:.200}") from error
    return module


def _run_pass(module: fx.GraphModule, function: Pass) -> fx.GraphModule:
    from torch import fx

    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    outputs = leaves(module.graph.output_node().meta["val"], Tensor)
    calls = {node: (node.target, node.args, node.kwargs) for node in module.graph.nodes}
    with interrupts(held=False):
        result = function(module)
    result = getattr(result, "graph_module", result)  # as in a PassResult
    if isinstance(result, fx.GraphModule):
        module = result
    elif isinstance(result, fx.Graph):
        module.graph = result
    module.graph.lint()
    module.recompile()
    for node, example in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["val"] = example
    changed = {
        node
        for node in module.graph.nodes
        if calls.get(node) != (node.target, node.args, node.kwargs)
    }
    with undisturbed():
        _update_examples(module, changed, Layouts(_fake_mode([*inputs, *outputs])))
    if _types_of(module.graph.output_node().meta["val"]) != _types_of(outputs):
        raise ValueError("it changed the number, shapes or dtypes of the graph's outputs")
    return module


def _update_examples(module: fx.GraphModule, changed: set[fx.Node], layouts: Layouts) -> None:
    """Gives a new `val` to the nodes that have changed, and to those that this affects."""
    from torch.fx.node import map_arg

    for node in module.graph.nodes:
        if node not in changed or node.op == "placeholder":
            continue
        args: Any = map_arg(node.args, lambda given: given.meta["val"])
        kwargs: Any = map_arg(node.kwargs, lambda given: given.meta["val"])
        if node.op == "call_function":
            example = layouts.infer(node.target, args, kwargs)
        elif node.op == "get_attr":
            found = attrgetter(node.target)(module)
            example = layouts.like(found) if isinstance(found, Tensor) else found
        elif node.op == "output":
            example = args[0]
        else:
            raise ValueError(f"it added {node.name}, which is a {node.op} and not a call_function")
        if not _is_alike(example, node.meta.get("val")):
            changed.update(node.users)
        node.meta["val"] = example


def _is_alike(new: object, old: object) -> bool:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return False
    return new.dtype == old.dtype and new.dim() == old.dim() and same_layout(new, old)


def _fake_mode(examples: Sequence[object]) -> FakeTensorMode:
    fakes = leaves(examples, FakeTensor)
    return fakes[0].fake_mode if fakes else FakeTensorMode()


def _types_of(examples: object) -> list[tuple[object, ...]]:
    return [(tensor.dtype, *tensor.shape) for tensor in leaves(examples, Tensor)]
