"""The compiler's passes, in order."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch.fx import GraphModule

from graphtap.compiler.assembly import Task, assemble
from graphtap.compiler.frontend.fallback import translate_plainly
from graphtap.compiler.frontend.translate import translate
from graphtap.compiler.ir.operations import Chain, HostCall, LibraryCall, Loop, Procedure
from graphtap.compiler.passes.chains import form_chains
from graphtap.compiler.passes.concatenations import expand_concatenations
from graphtap.compiler.passes.dead_code import eliminate_dead_code
from graphtap.compiler.passes.fusion import fuse
from graphtap.compiler.passes.hoisting import hoist_scalar_calls
from graphtap.compiler.passes.overwriting import overwritable
from graphtap.compiler.passes.stores import Stores
from graphtap.compiler.plan import Plan
from graphtap.compiler.restarts import resuming
from graphtap.compiler.target import Launch, Target


def compile_plan(
    module: GraphModule, target: Target, frozen: Collection[int] = (), *, check_inputs: bool = False
) -> tuple[Plan, list[Task]]:
    """The plan of a functional graph, and what it runs. It must be linked with a fallback.

    With `check_inputs`, it gives up if an input's layout is not its placeholder's.
    """
    procedure = optimised(module, target, frozen)
    tasks = list(_tasks(procedure, target))
    return assemble(procedure, tasks, target, can_restart=True, check_inputs=check_inputs), tasks


def plan_of_calls(module: GraphModule, target: Target, *, resumes: bool = False) -> Plan:
    """A call for each node of any graph. One that `resumes` can be another plan's fallback."""
    procedure = translate_plainly(module)
    if resumes:
        procedure = resuming(procedure)
    return assemble(procedure, list(_tasks(procedure, target)), target)


def optimised(module: GraphModule, target: Target, frozen: Collection[int] = ()) -> Procedure:
    """The graph in the IR, after all passes. `frozen` has the positions of constant inputs."""
    procedure = translate(module, target, frozen)
    procedure = hoist_scalar_calls(procedure)
    procedure = eliminate_dead_code(procedure)
    procedure = expand_concatenations(procedure, target)
    procedure = fuse(procedure, target.fusion)
    return form_chains(procedure, target.fusion, target.threads())


def _tasks(procedure: Procedure, target: Target) -> Iterator[Task]:
    """What runs, in order: a kernel for each operation that is not a call on the host."""
    stores = Stores(procedure)
    for operation in procedure.operations:
        if isinstance(operation, Loop | LibraryCall | Chain):
            launch = target.render(operation, stores.of(operation))
            if isinstance(operation, Loop) and isinstance(launch, Launch):
                launch.overwritable = overwritable(operation)
            yield launch
        elif isinstance(operation, HostCall):
            yield operation
