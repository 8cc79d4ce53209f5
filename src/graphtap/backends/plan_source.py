"""Gets the plans of one segment from a backend: at once, or while calls go on without them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

from graphtap.backends.cpu import toolchain
from graphtap.backends.passes import Pass
from graphtap.backends.plan_cache import background, environment
from graphtap.backends.plan_cache.codec import NotPortableError
from graphtap.backends.plan_cache.lookup import PlanLookup
from graphtap.backends.plans import CompiledSegment
from graphtap.backends.segments import Backend, compile_segment
from graphtap.lowering import LoweringError, Segment

MOST_COMPILATIONS = 6  # for sizes that one plan cannot serve together, such as 1 and more


def load_compiler(*, starts_process: bool) -> None:
    """Its modules are imported by now."""
    if starts_process:
        background.start_early()
    environment.versions()


class PlanSource:
    """The native backend's plans come from its cache or its background process.

    The caller waits for any other backend's, and for one that only this process can compile.
    """

    def __init__(
        self,
        segment: Segment,
        backend: Backend,
        level: str,
        frozen: Collection[int],
        *,
        waits: bool,
        passes: Sequence[Pass] = (),
    ) -> None:
        self._segment, self._backend, self._level, self._frozen = segment, backend, level, frozen
        self._waits, self._passes = waits, passes
        self._compilations = 0
        self._lookup: PlanLookup | None = None
        if backend == "native" and level == "aten" and not passes:
            with suppress(NotPortableError):
                self._lookup = PlanLookup(segment, frozen)

    @property
    def waits(self) -> bool:
        return self._waits or self._lookup is None or not background.is_available()

    def is_compiling(self) -> bool:
        return self._lookup is not None and self._lookup.is_waiting()

    def get(self, inputs: Sequence[object], *, may_compile: bool = True) -> CompiledSegment | None:
        """A plan for inputs like these, unless there is none yet, or there will be none."""
        if self._lookup:
            try:
                return self._from_cache(self._lookup, inputs, may_compile)
            except NotPortableError:
                self._lookup = None
            except toolchain.CompilerError as error:
                toolchain.give_up(error)
                if not self.waits:  # a list of ATen calls is not worth a wait
                    raise LoweringError("there is no working C++ compiler") from None
                self._lookup = None
        if not may_compile or not self._count_compilation():
            return None
        return compile_segment(
            self._segment,
            inputs,
            self._backend,
            level=self._level,
            frozen=self._frozen,
            passes=self._passes,
        )

    def _from_cache(
        self, lookup: PlanLookup, inputs: Sequence[object], may_compile: bool
    ) -> CompiledSegment | None:
        if plan := lookup.find(inputs):
            return plan
        if not may_compile or lookup.has_job or not self._count_compilation():
            return None
        toolchain.require_compiler()
        if self.waits:
            return lookup.compile_now(inputs)
        lookup.compile_in_background(inputs)
        return None

    def _count_compilation(self) -> bool:
        self._compilations += 1
        return self._compilations <= MOST_COMPILATIONS
