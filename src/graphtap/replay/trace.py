"""One recorded way through a program, with the branches that leave it where a check comes out
otherwise.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from graphtap import _C
from graphtap.errors import warn_of_fallback
from graphtap.graph import Node, Value
from graphtap.graph.ir import values_made, values_used
from graphtap.monitor import Recording, Step
from graphtap.monitor.state.steps import ARGS, KWARGS, PROGRAM, values_in
from graphtap.recorder.process import age_without_collecting, collecting_less
from graphtap.replay.executable import Executable, Failure, loaded_by_guards
from graphtap.replay.journal import Journal
from graphtap.replay.options import Options
from graphtap.replay.replayable import early_calls
from graphtap.replay.routine import assemble
from graphtap.runtime.exclusion import exclusively
from graphtap.runtime.timesheet import Activity, spending_time_on
from graphtap.signals import is_interrupt, reraise_interrupt

# A node's number, and a value's among those it makes: the same in traces that agree so far.
Address = tuple[int, int]


def _miss(step: Step, error: BaseException | None, read: object) -> None:
    if error:
        reraise_interrupt(error)


@dataclass(slots=True)
class Wiring:
    """What a trace takes from its parent and hands to its branches.

    A change makes a new one, as threads may use it.
    """

    carried: list[Address] = field(default_factory=list)
    handed: dict[Node, list[Address]] = field(default_factory=dict)
    executable: Executable | None = None


class Trace:
    def __init__(self, recording: Recording, options: Options) -> None:
        self.recording, self._options = recording, options
        self.parent: Trace | None = None
        self.start = 0  # of a branch: the number of the check at which it leaves its parent
        self.branches: dict[Node, list[Trace]] = {}
        self.hits = 0
        self.wiring = Wiring()
        self.guards: Any = self._first_check

    def _first_check(self, program: object, args: object, kwargs: object) -> object:
        """What the guards loaded, or None if one of them fails."""
        loaded = Step(_C.make_tuple, tuple(loaded_by_guards(self.recording)))
        with spending_time_on(Activity.RECORDING), collecting_less():
            self.guards = assemble([PROGRAM, ARGS, KWARGS], self.recording.guards, loaded, _miss)
            age_without_collecting()
        return self.guards(program, args, kwargs)

    def replay(
        self,
        journal: Journal,
        inputs: tuple[object, ...],
        call: tuple[object, ...],
        failed: list[Trace],
        wiring: Wiring,
    ) -> object:
        """The result, or a Failure. `call` is what guards take."""
        try:
            executable = wiring.executable or self._make_executable(wiring)
        except BaseException as error:  # what a parent has done must be undone
            if not is_interrupt(error):
                warn_of_fallback(
                    f"graphtap failed to prepare a replay, with {error!r}. Please report this"
                )
            return Failure(None, error)
        outcome = executable.run(journal, *inputs)
        if type(outcome) is not Failure:
            self.hits += 1
            if not executable.is_settled:
                executable.settle()
            return outcome
        failed.append(self)
        if outcome.carried is None or outcome.node is None:
            return outcome
        journal.leave_mode()
        at_hand = dict(zip(wiring.handed[outcome.node], outcome.carried))
        for branch in self.branches[outcome.node]:
            onward = branch.wiring
            if (
                all(map(at_hand.__contains__, onward.carried))
                and (loaded := branch.guards(*call)) is not None
            ):
                carried = map(at_hand.__getitem__, onward.carried)
                further = branch.replay(journal, (*loaded, *carried), call, failed, onward)
                if type(further) is not Failure or not branch._has_not_begun(further):
                    return further
        return outcome

    def _has_not_begun(self, failure: Failure) -> bool:
        return failure.node is self.recording.graph.nodes[self.start]

    def _make_executable(self, wiring: Wiring) -> Executable:
        forks = {
            check: list(map(self._value_at, addresses))
            for check, addresses in wiring.handed.items()
        }
        carried = list(map(self._value_at, wiring.carried))
        # Or each thread would make one of its own, and compile its stages.
        with spending_time_on(Activity.RECORDING), exclusively(), collecting_less():
            wiring.executable = wiring.executable or Executable(
                self.recording, self._options, self.start, carried, forks
            )
            age_without_collecting()
        return wiring.executable

    def _value_at(self, address: Address) -> Value:
        return values_made(self.recording.graph.nodes[address[0]])[address[1]]

    def family(self) -> list[Trace]:
        return [
            self,
            *(
                kin
                for group in [*self.branches.values()]
                for branch in group
                for kin in branch.family()
            ),
        ]

    def fork_for(self, other: Trace) -> int:
        """The number of the check after which `other`, whose guards held along with ours, went
        another way. Or 0.
        """
        ours, theirs = self.recording.graph.nodes, other.recording.graph.nodes
        # Then only one of them keeps autograd.
        if self.recording.differentiates != other.recording.differentiates:
            return 0
        for index, (a, b) in enumerate(zip(ours, theirs)):
            if _shape_of(a) != _shape_of(b):
                return 0
            if a.kind == "check" and repr(a.args[1]) != repr(b.args[1]):
                is_early = a in early_calls(self.recording)
                return index if index > self.start and not is_early else 0
        return 0

    def attach(self, branch: Trace, index: int) -> None:
        """From now on a call that fails check number `index` goes on in `branch`."""
        recording, nodes = branch.recording, branch.recording.graph.nodes
        early = set(early_calls(recording))
        used = values_in([recording.result, *(effect.step for effect in recording.effects)])
        needed = {
            value.first
            for value in (*used, *(v for node in nodes[index:] for v in values_used(node)))
        }
        branch.parent, branch.start = self, index
        branch.wiring.carried = [
            (number, position)
            for number, node in enumerate(nodes[:index])
            for position, value in enumerate(values_made(node))
            if value in needed
            and node.target is not None
            and node not in early
            and value not in recording.graph.tensors
        ]
        self.branches.setdefault(self.recording.graph.nodes[index], []).append(branch)
        branch._ask_ancestors()

    def _ask_ancestors(self) -> None:
        """Have each trace on the way here keep the values that this one needs."""
        child = self
        while parent := child.parent:
            old, check = parent.wiring, parent.recording.graph.nodes[child.start]
            handed = old.handed.get(check, [])
            absent = [address for address in child.wiring.carried if address not in handed]
            if absent or not handed:
                carried = [
                    address
                    for address in absent
                    if address[0] < parent.start and address not in old.carried
                ]
                parent.wiring = Wiring(old.carried + carried, old.handed | {check: handed + absent})
            child = parent


def _shape_of(node: Node) -> tuple[object, ...]:
    made = [
        (value.shape, value.dtype, value.varies) if not value.varies else value.varies
        for value in node.outputs
    ]
    return node.kind, node.source, len(node.inner), node.marks, made
