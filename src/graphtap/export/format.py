"""What differs between the formats of exported files.

Each is a subclass, in a module of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental import _config

from graphtap import torch_details
from graphtap.export import rewrites
from graphtap.export.formulas.table import standard
from graphtap.export.hooks import Lowering
from graphtap.export.interface import Interface
from graphtap.export.report import ExportReport
from graphtap.export.standins import StandIn
from graphtap.graph import Node, Value
from graphtap.graph.signatures import short_name

Runner = Callable[[list[Tensor]], list[Tensor]]


class NotRunnableError(Exception):
    """The file loads, but nothing here can run it."""


class Format:
    name = ""  # of its keyword in `register_export`, and of the extra that installs `packages`
    title = ""
    suffix = ""
    runtime = ""
    packages: ClassVar[tuple[str, ...]] = ()
    is_half = False
    is_pure = False  # whether the file can change neither its inputs nor its weights
    can_fail = True  # whether the file can end a run with an error
    has_recurrent_ops = True
    calls: ClassVar[dict[object, Callable[..., object]]] = rewrites.CALLS

    def __init__(self) -> None:
        self.stand_ins: list[StandIn] = []

    # The file

    def write(
        self, exported: ExportedProgram, interface: Interface, report: ExportReport, path: Path
    ) -> None:
        raise NotImplementedError

    def load(self, path: Path, interface: Interface, report: ExportReport) -> Runner:
        """Raises NotRunnableError, now or on a run, if the file is sound but cannot run here."""
        raise NotImplementedError

    def inputs(self, interface: Interface) -> dict[str, Value]:
        return interface.inputs | interface.carried if self.is_pure else interface.inputs

    def feeds(self, interface: Interface, inputs: list[Tensor]) -> list[Tensor]:
        """What the file is given when the program is given `inputs`."""
        return list(
            map(self.example, inputs + interface.carried_state() if self.is_pure else inputs)
        )

    def kept(self, interface: Interface) -> list[Value]:
        """Of the tensors that the program writes, those that the file holds between runs."""
        return [] if self.is_pure else list(interface.carried.values())

    def keeping_nothing(self) -> Format:
        """For a file whose outputs are not the program's."""
        return self

    def names(self, inputs: list[str], outputs: list[str]) -> tuple[list[str], list[str]]:
        """As the file can spell them."""
        return inputs, outputs

    def converts(self, op: str) -> bool:
        """Whether its converter knows another library's op, such as `torchvision::nms`."""
        return False

    # Tracing

    @contextmanager
    def tracing(self, *, is_dynamic: bool) -> Iterator[None]:
        """Keeps torch from fixing the length of an LSTM's input, and dimensions that are 1."""
        with ExitStack() as stack:
            if is_dynamic:
                stack.enter_context(_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
            if is_dynamic and self.has_recurrent_ops:
                standard()  # is kept for good, so it must not be made of the patched ops
                _forget_recurrent_kernels()
                stack.callback(_forget_recurrent_kernels)
                for patch in torch_details.recurrent_loops():
                    stack.enter_context(patch)
            yield

    def hooked(self, node: Node, lowering: Lowering, arguments: dict[str, object]) -> list[Tensor]:
        """The results of a call whose lowering is written in the format's own language."""
        self.stand_ins.append(StandIn(node, lowering, arguments))
        return self.stand_ins[-1].trace()

    def custom_calls(self) -> list[str]:
        """The names of those that are to be custom ops or layers."""
        return [
            short_name(each.node.target) for each in self.stand_ins if not callable(each.lowering)
        ]

    def example(self, tensor: Tensor) -> Tensor:
        """An input as the file takes it."""
        return tensor

    def entering(self, tensor: Tensor, value: Value) -> Tensor:
        """The inverse of `example`."""
        return tensor

    def leaving(self, tensor: Tensor) -> Tensor:
        """An output as the file gives it."""
        return tensor


def _forget_recurrent_kernels() -> None:
    """torch's patches leave the kernel that was last used in a cache."""
    for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        op._dispatch_cache.clear()
