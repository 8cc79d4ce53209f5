"""The arguments of `compile`."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from graphtap.backends.passes import Pass
from graphtap.backends.segments import Backend
from graphtap.lowering import Segment
from graphtap.runtime.exclusion import exclusively
from graphtap.signals import reraise_interrupt

if TYPE_CHECKING:
    from graphtap.backends.plan_source import PlanSource


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class Options:
    backend: Backend = "native"
    freeze: bool = False
    dynamic: object = None
    fullgraph: bool = False
    level: str = "aten"
    verify: bool = False
    passes: tuple[Pass, ...] = ()

    def waits(self) -> bool:
        """Whether a call waits for its plans, so that timing has no say in which calls get them."""
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return self.verify or is_deterministic or is_set("GRAPHTAP_SYNC")

    def load_backend(self) -> None:
        """A call that is recorded is slow anyway, so it does what the first hit would wait for."""
        if self.backend == "native":
            compiles_here = self.level != "aten" or bool(self.passes) or self.waits()
            _load_compiler(starts_process=not compiles_here)

    def plan_source(self, segment: Segment, frozen: Collection[int] = ()) -> PlanSource:
        from graphtap.backends.plan_source import PlanSource  # it imports the whole compiler

        return PlanSource(
            segment, self.backend, self.level, frozen, waits=self.waits(), passes=self.passes
        )


@functools.cache
def _load_compiler(*, starts_process: bool) -> None:
    try:
        with exclusively():
            from graphtap.backends.plan_source import load_compiler

            load_compiler(starts_process=starts_process)
    except Exception as error:  # the first hit meets it again, and reports it
        reraise_interrupt(error)
