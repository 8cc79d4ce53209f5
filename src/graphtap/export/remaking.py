"""Makes a graph's calls again, on the symbolic tensors of `torch.export`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from graphtap import torch_details
from graphtap.errors import ExportError
from graphtap.export import dataflow, naming, numbers
from graphtap.export.extensions import foreign_ops
from graphtap.export.format import Format
from graphtap.export.hooks import hook_of
from graphtap.export.interface import Interface
from graphtap.export.numbers import SYMBOLIC, Read
from graphtap.export.report import first_line
from graphtap.export.requirements import Requirements
from graphtap.graph import Mode, Node, Value, evaluator
from graphtap.graph.interpreter import calls_in
from graphtap.graph.modes import switched
from graphtap.graph.signatures import full_name
from graphtap.graph.trees import leaves, map_tree
from graphtap.recorder.ops import LAYOUT_QUERIES


class Remaker(evaluator.Evaluator):
    """One pass through a graph. Its `env` and `open_sizes` must be filled first."""

    def __init__(self, interface: Interface, format: Format, watched: Sequence[Value]) -> None:
        super().__init__({})
        self.interface, self.format = interface, format
        self.requirements = Requirements(format)
        self.open_sizes: dict[str, torch.SymInt] = {}  # by the names of their dimensions
        self.pinned: dict[str, Node] = {}  # for a dimension's name, the call that fixed its size
        self.made: list[tuple[Node, ...]] = []  # each call, after the Functions that it is in
        self.watched: dict[Value, Any] = dict.fromkeys(watched)  # each as it was when it was made
        self.allows_empty = False  # whether a size that is compared may be 0
        self._within: tuple[Node, ...] = ()
        needed = dataflow.needed_calls(interface.graph, [*interface.outputs.values(), *watched])
        self._depend_on_inputs = dataflow.varying_calls(interface)
        self._varying = self._depend_on_inputs & needed

    def calls(self, nodes: Iterable[Node]) -> Iterable[Node]:
        """Those that failed too, since other inputs might not make them fail."""
        if self._within:
            yield from calls_in(nodes, opens=lambda _: False)
            return
        for node in nodes:
            yield from [node] if "failed" in node.marks else super().calls([node])

    def call(self, node: Node) -> None:
        path = (*self._within, node)
        self.made.append(path)
        try:
            with traceback.annotate({naming.KEY: len(self.made) - 1}):
                self._call(node)
                for value in (value for value in node.outputs if value in self.watched):
                    self.watched[value] = self.substitute(value).clone()
        except ExportError:
            raise
        except Exception as error:
            cause = f"{full_name(node.target)} cannot be exported: {first_line(error)}"
            raise ExportError(cause, place=node.source, remedy=_remedy(path)) from error
        for name, size in list(self.open_sizes.items()):
            if size.node.expr.is_number:
                self.pinned[name] = node
                del self.open_sizes[name]

    def substitute(self, tree: object) -> Any:
        given = evaluator.substitute(tree, self.env)
        return map_tree(lambda leaf: None if isinstance(leaf, torch.Generator) else leaf, given)

    def _call(self, node: Node) -> None:
        is_in_extension = bool(self._within) and self._within[-1].kind == "extension"
        if "failed" in node.marks:
            self._require_failure(node)
        elif node.kind == "check":
            self.requirements.equal(node, self.substitute(node.args[0]), *node.args[1:])
        elif hook := hook_of(node, self.format.name):
            self._hooked(node, *hook)
        elif node.kind == "function" or (node.kind == "extension" and self._is_as_recorded(node)):
            self._inline(node)
        elif not is_in_extension and _is_constant(node, self._varying):
            self._as_recorded(node)
        elif node.target in numbers.READS:
            args, kwargs = numbers.as_symbols(self.substitute((node.args, node.kwargs)))
            self.env[node.outputs[0]] = Read(numbers.READS[node.target](*args, **kwargs).detach())
        elif self._needs_tensors(node, args := self.substitute(node.args)):
            self._compute(node, args)
        elif node.target not in self.format.calls and _is_about_python(node):
            _refuse_unseen_read(node)
            self._as_recorded(node)
        else:
            # Autocast has had its say on the ops that an extension ran.
            with switched(Mode(), Mode(autocast=() if is_in_extension else node.mode.autocast)):
                self._make(node)

    def _needs_tensors(self, node: Node, args: tuple[object, ...]) -> bool:
        if numbers.needs_tensors(node, args):
            return True
        return self.allows_empty and numbers.differs_at_zero(node, args)

    def _inline(self, node: Node) -> None:
        self._within += (node,)
        self.run(node.inner)
        self._within = self._within[:-1]
        if node.outputs and not node.outputs[0].is_tensor:
            self.env[node.outputs[0]] = node.outputs[0].sample

    def _as_recorded(self, node: Node) -> None:
        self.env |= {value: value.sample for value in node.outputs}

    def _make(self, node: Node) -> None:
        args, kwargs = self.substitute((node.args, node.kwargs))
        table = numbers.ON_SYMBOLS if numbers.has_symbols(args) else {}
        target = self.format.calls.get(node.target) or table.get(node.target, node.target)
        is_under_no_grad = self.interface.graph.mode.grad and not node.mode.grad
        is_untracked = is_under_no_grad and not self.format.is_pure
        if is_untracked:  # for whoever differentiates the loaded module
            args, kwargs = map_tree(_detached, (args, kwargs))
        self.bind(node.result, numbers.call(node, target, args, kwargs))
        if is_untracked:  # a tensor that is changed in place keeps its history
            self.env |= {x: self.env[x.same] for x in node.outputs if x.same in self.env}

    def _require_failure(self, node: Node) -> None:
        """The program caught this call's error. One that needs no data is raised on every run."""
        if node not in self._depend_on_inputs:
            return
        args, kwargs = numbers.as_symbols(self.substitute((node.args, node.kwargs)))
        try:
            with disable_proxy_modes_tracing():
                evaluator.callable_of(node)(*args, **kwargs)
        except Exception as error:
            if not torch_details.is_for_lack_of_data(error):
                return
        name = full_name(node.target)
        cause = f"the program catches an error of {name}, which other inputs may not raise"
        remedy = "Test for that case with an `if`, or use another example."
        raise ExportError(cause, place=node.source, remedy=remedy)

    def _compute(self, node: Node, args: tuple[object, ...]) -> None:
        """What a file cannot compute from a number, it can still require of it."""
        result = numbers.compute(node, args) if len(node.outputs) == 1 else None
        if result is not None:
            self.env[node.outputs[0]] = result
            if (raises := numbers.would_raise(node, args, result)) is not None:
                self.requirements.no_error(node, raises)
            return
        for value in node.inputs:
            self.requirements.equal(node, self.env[value], value.sample)
        self._as_recorded(node)

    def _is_as_recorded(self, node: Node) -> bool:
        """Whether the ops that an extension ran are those that it would run now."""
        given = evaluator.substitute(node.inputs, self.env)
        sizes = [n for each in given for n in (each.shape if isinstance(each, Tensor) else [each])]
        return not foreign_ops(node) and not any(isinstance(n, (Read, *SYMBOLIC)) for n in sizes)

    def _hooked(self, node: Node, language: str, lowering: Any) -> None:
        arguments = numbers.as_symbols(self.substitute(node.arguments))
        if language == "torch":
            results = lowering(**arguments)
        else:
            results = self.format.hooked(node, lowering, arguments)
        self.env.update(zip(node.outputs, leaves(results, Tensor), strict=True))


def _detached(leaf: object) -> object:
    if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
        return leaf.detach()
    return leaf


def _is_constant(node: Node, varying: set[Node]) -> bool:
    """Whether a call gives numbers that are the same on every run, or that nothing needs."""
    gives_numbers = bool(node.outputs) and not any(value.is_tensor for value in node.outputs)
    return node.target is type or (gives_numbers and node not in varying and not node.writes)


def _refuse_unseen_read(node: Node) -> None:
    gives_text = any(type(value.sample) is str for value in node.outputs)
    prints = gives_text and node.target not in (getattr, Tensor.type)
    if prints or any(op.target is torch.ops.aten._local_scalar_dense.default for op in node.walk()):
        cause = (
            "the result depends on what this line makes of a tensor's contents, "
            "which no file can compute"
        )
        remedy = "Read the number with item(), or keep it a tensor."
        raise ExportError(cause, place=node.source, remedy=remedy)


def _is_about_python(node: Node) -> bool:
    """Whether a call is about a tensor's text, address, hooks or identity."""
    gives_tensors = any(value.is_tensor for value in node.outputs)
    if node.writes or gives_tensors or node.target in LAYOUT_QUERIES:
        return False
    if node.target is getattr:
        return node.args[1] not in ("shape", "nbytes")
    return not node.outputs or any(value.is_tensor for value in node.inputs)


def _remedy(calls: tuple[Node, ...]) -> str:
    owner = next((node for node in calls if node.kind in ("function", "extension")), None)
    if owner is None:
        return (
            "Write that line with other ops, "
            "or put it in an autograd.Function and use graphtap.register_export."
        )
    return f"Give {full_name(owner.target)} a lowering with graphtap.register_export."
