"""Compares a file with the program that it was made from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graphtap.analysis.accuracy import error_of
from graphtap.errors import CheckFailedError, ExportError
from graphtap.export import cases as variants
from graphtap.export import dataflow, reference
from graphtap.export.format import NotRunnableError, Runner
from graphtap.export.interface import Interface
from graphtap.export.reference import Case
from graphtap.export.report import ExportReport, first_line
from graphtap.graph import Node, Value
from graphtap.graph.interpreter import successful_calls
from graphtap.graph.ir import all_nodes
from graphtap.graph.restoring import generators_of
from graphtap.graph.signatures import full_name

_LONGEST_TRIED = 1024  # of the sizes at which a range ends
_LENIENCE = 10  # on variations of the examples, where rounding errors may be larger


class Verifier:
    def __init__(
        self, interface: Interface, report: ExportReport, tolerance: float, shares_rng: bool
    ) -> None:
        self.interface, self.report, self.tolerance = interface, report, tolerance
        graph = interface.graph
        draws = [node for node in all_nodes(graph.nodes) if "random" in node.marks]
        is_seeded = shares_rng and not any(map(generators_of, draws))
        self.random = {} if is_seeded else dataflow.random_outputs(interface)
        self._reference = (
            reference.run_program if reference.can_run_program(interface) else reference.run_graph
        )

    def compare(
        self, run: Runner, cases: list[Case], watch: Callable[[Sequence[Value]], Runner]
    ) -> None:
        """`watch` makes a file whose outputs are the given values."""
        for case in cases:
            expected = self._reference(self.interface, case)
            errors = self._errors(self._run(run, case), expected)
            if errors:
                worst = max(errors, key=errors.__getitem__)
                if errors[worst] > self.tolerance:
                    raise self._mismatch(case, worst, errors[worst], watch)
                self.report.error = max(self.report.error or 0.0, errors[worst])
                self.report.runs += 1
        if self.report.runs:
            for case in variants.varied_cases(self.interface):
                self._compare_variation(run, case, watch)
            named = variants.sizes_of(self.interface, cases[0])
            for name in filter(named.__contains__, self.report.dimensions):
                self._try_range(run, name)
        if self.random:
            self._require_randomness(run, cases[0])
            self.report.not_compared += [
                f"{name} is random, by {node.source}" for name, node in self.random.items()
            ]

    def _errors(self, actual: list[Tensor], expected: list[Tensor]) -> dict[str, float]:
        outputs = zip(self.interface.outputs, actual, expected, strict=True)
        return {
            name: error_of(got, wanted) for name, got, wanted in outputs if name not in self.random
        }

    def _compare_variation(
        self, run: Runner, case: Case, watch: Callable[[Sequence[Value]], Runner]
    ) -> None:
        """Nobody chose these inputs, so the program may refuse them or be ill-conditioned."""
        if not reference.stays_on_known_paths(self.interface, case):
            return
        try:
            expected = self._reference(self.interface, case)
        except Exception:
            return
        try:
            actual = self._run(run, case)
        except ExportError:
            return  # a failed check, which is the file's way to say that it does not hold here
        errors = self._errors(actual, expected)
        if suspects := [
            name for name, error in errors.items() if error > self.tolerance * _LENIENCE
        ]:
            noise = self._noise(case, expected)
            for name in suspects:
                if errors[name] > noise[name] * _LENIENCE and noise[name] < math.inf:
                    raise self._mismatch(case, name, errors[name], watch)
        if (name := case.name.removeprefix("the example inputs ")) not in self.report.variations:
            self.report.variations.append(name)

    def _try_range(self, run: Runner, name: str) -> None:
        """Compares at its ends. Tracing takes no size to be 0, and knows no arm's needs."""
        least, greatest = self.report.dimensions[name]
        if least == 1 and self._holds_at(run, {name: 1}) is False:
            self.report.dimensions[name] = 2, greatest
        elif least == 1 and self._holds_at(run, {name: 0}):
            self.report.dimensions[name] = 0, greatest
        if (
            greatest
            and greatest <= _LONGEST_TRIED
            and self._holds_at(run, {name: greatest}) is False
        ):
            self.report.dimensions[name] = self.report.dimensions[name][0], greatest - 1
        if self.interface.body and greatest is None:
            example = variants.example_case(self.interface)
            larger = variants.sizes_of(self.interface, example)[name] + 1
            if self._holds_at(run, {name: larger}) is False:
                self.report.assumptions.append(f"the file fails where {name} is {larger}")

    def _holds_at(self, run: Runner, sizes: dict[str, int]) -> bool | None:
        """False if the file fails there, and None if that cannot be told."""
        case = variants.with_sizes(self.interface, variants.example_case(self.interface), sizes)
        if not case or not reference.stays_on_known_paths(self.interface, case):
            return None
        try:
            expected = self._reference(self.interface, case)
        except Exception:
            return None
        try:
            errors = self._errors(self._run(run, case), expected)
        except ExportError:
            return False
        worst = max(errors, key=errors.__getitem__)
        if errors[worst] <= self.tolerance * _LENIENCE:
            return True
        if all(sizes.values()) and self._noise(case, expected)[worst] * _LENIENCE < errors[worst]:
            raise ExportError(f"on {case.name}, {worst} differs from the program's")
        return None

    def _noise(self, case: Case, expected: list[Tensor]) -> dict[str, float]:
        """How far the program's own outputs move when its inputs do in their last bits."""
        try:
            nearby = [
                self._reference(self.interface, nudged)
                for nudged in variants.nudged_cases(self.interface, case)
            ]
        except Exception:
            return dict.fromkeys(self.interface.outputs, math.inf)
        errors = [self._errors(results, expected) for results in nearby]
        return {name: max(each[name] for each in errors) for name in errors[0]}

    def _run(self, run: Runner, case: Case, seed: int = reference.SEED) -> list[Tensor]:
        try:
            with torch.random.fork_rng():
                torch.manual_seed(seed)
                return run([tensor.clone() for tensor in case.tensors])
        except (ExportError, NotRunnableError):
            raise
        except Exception as error:
            raise ExportError(
                f"the file failed on {case.name}, with {first_line(error)}"
            ) from error

    def _require_randomness(self, run: Runner, case: Case) -> None:
        """Converters like to drop dropout.

        Where the program gives something new each time, so must the file.
        """
        ours = [reference.run_graph(self.interface, case, seed) for seed in range(4)]
        theirs = [self._run(run, case, seed) for seed in range(4)]
        for i, name in enumerate(self.interface.outputs):
            varies = all(error_of(ours[a][i], ours[b][i]) for a in range(4) for b in range(a))
            if (
                name in self.random
                and varies
                and not any(error_of(other[i], theirs[0][i]) for other in theirs)
            ):
                node = self.random[name]
                remedy = "Call model.eval() before capturing, or pass the random numbers in."
                raise ExportError(
                    f"{full_name(node.target)} is not random in the file",
                    place=node.source,
                    remedy=remedy,
                )

    def _mismatch(self, case: Case, output: str, error: float, watch: Any) -> ExportError:
        cause = f"on {case.name}, {output} differs from the program's by {error:.1e} of its scale"
        remedy = f"Nothing was written. The limit is {self.tolerance:.0e}; tolerance= changes it."
        try:
            node = self._first_difference(case, watch)
        except CheckFailedError as failure:
            return ExportError(
                f"{cause}: {failure.cause}", place=failure.place, remedy=failure.remedy
            )
        except Exception:
            # A file with every value as an output may be more than the format can take.
            node = None
        if node is None:
            return ExportError(cause, remedy=remedy)
        where = f"the first node that differs is {node.name} ({full_name(node.target)})"
        return ExportError(f"{where}: {cause}", place=node.source, remedy=remedy)

    def _first_difference(
        self, case: Case, watch: Callable[[Sequence[Value]], Runner]
    ) -> Node | None:
        values = list(self._comparable())
        expected = reference.run_graph(self.interface, case, wanted=values)
        actual = self._run(watch(values), case)
        return next(
            (
                v.node
                for v, a, e in zip(values, actual, expected)
                if error_of(a, e) > self.tolerance
            ),
            None,
        )

    def _comparable(self) -> Iterator[Value]:
        drawn = dataflow.random_memory(self.interface.graph) if self.random else {}
        for node in successful_calls(self.interface.graph.nodes):
            is_unwritten = "empty" in full_name(node.target)
            for value in node.outputs:
                is_plain = value.is_tensor and value.strides is not None and all(value.shape)
                if is_plain and not is_unwritten and value.root not in drawn:
                    yield value
