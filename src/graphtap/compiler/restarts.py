"""A plan that gives up runs its graph again on ATen, without repeating its calls' effects.

The executor keeps a record of each call that has one, by its node's name, and hands those to the
second run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from graphtap.compiler.ir.operations import HostCall, Procedure
from graphtap.compiler.ir.sizes import hint
from graphtap.compiler.ir.values import Buffer, Object
from graphtap.runtime.noise import draw_quickly

bernoulli = torch.ops.aten.bernoulli.p

# Keeping larger noise alive until the plan returns costs more than copying the generator's state.
LARGE_NOISE = 1 << 12


class Draw(NamedTuple):
    """The record of dropout's noise: the default generator's state around it.

    Any other call's record is its result.
    """

    before: torch.Tensor
    after: torch.Tensor


def is_recorded_as_draw(call: HostCall, device: torch.device) -> bool:
    if device != torch.default_generator.device:
        return False
    if call.function is not bernoulli or call.kwargs or not isinstance(call.result, Buffer):
        return False
    return len(call.args) == 2 and hint(call.result.view.numel) >= LARGE_NOISE


def draw(like: torch.Tensor, chance: object) -> tuple[torch.Tensor, Draw]:
    before = torch.default_generator.get_state()
    noise = draw_quickly(like, chance, before)
    if noise is None:
        noise = bernoulli(like, chance)
    return noise, Draw(before, torch.default_generator.get_state())


def resuming(procedure: Procedure) -> Procedure:
    """The procedure with the records as its last input."""
    records = Object("records", input=len(procedure.inputs))
    operations = list(procedure.operations)
    for position, call in enumerate(operations):
        if isinstance(call, HostCall) and call.effect:
            operations[position] = replace(
                call, function=_once, args=(records, call.effect, call.function, *call.args)
            )
    return replace(procedure, inputs=[*procedure.inputs, records], operations=operations)


def _once(
    records: Mapping[str, object],
    name: str,
    function: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    if name not in records:
        return function(*args, **kwargs)
    record = records[name]
    return _draw_again(record, *args) if isinstance(record, Draw) else record


def _draw_again(record: Draw, *args: object) -> object:
    """From a copy of the generator: setting the real one back would undo other threads' draws."""
    generator = torch.Generator().set_state(record.before)
    noise = bernoulli(*args, generator=generator)
    another_thread_drew = not torch.equal(generator.get_state(), record.after)
    # If so, these numbers may have been that thread's.
    return bernoulli(*args) if another_thread_drew else noise
