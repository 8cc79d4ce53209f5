"""Random chains of views and writes, lowered and compared with eager."""

import random

import pytest
import torch
from lowering.harness import assert_agrees, lowered_program

from graphtap.lowering import LoweringError

STEPS = [
    lambda a, b: a.transpose(0, -1),
    lambda a, b: a[1:],
    lambda a, b: a[..., ::2],
    lambda a, b: a[-1],
    lambda a, b: a[None],
    lambda a, b: a.squeeze(),
    lambda a, b: a.reshape(-1),
    lambda a, b: a.reshape(2, -1),
    lambda a, b: a.chunk(2, -1)[-1],
    lambda a, b: a.unbind(-1)[0],
    lambda a, b: a.movedim(0, -1),
    lambda a, b: a.diagonal(),
    lambda a, b: a.detach(),
    lambda a, b: a.contiguous(),
    lambda a, b: a.clone(),
    lambda a, b: a + b,
    lambda a, b: a.mul_(1.5),
    lambda a, b: a.add_(b),
    lambda a, b: a.copy_(b),
    lambda a, b: a.sub_(b.sum()),
    lambda a, b: a.zero_(),
    lambda a, b: a.fill_(3),
    lambda a, b: a.masked_fill_(a > 0, -2),
    lambda a, b: a.clamp_(min=-0.5),
    lambda a, b: a.tril_(),
    lambda a, b: a.index_fill_(0, torch.tensor([0]), 7),
    lambda a, b: a[:].unsqueeze_(0),
    lambda a, b: torch.neg(b, out=a) if a.shape == b.shape else a,
]


def generated(seed):
    """A program of those of 14 random steps that eager takes."""
    choose, steps, trial = random.Random(seed), [], inputs()
    for _ in range(14):
        step, i, j = (
            choose.choice(STEPS),
            choose.randrange(len(trial)),
            choose.randrange(len(trial)),
        )
        try:
            trial.append(step(trial[i], trial[j]))
        except (RuntimeError, IndexError):
            continue
        steps.append((step, i, j))

    def program(*tensors):
        tensors = list(tensors)
        for step, i, j in steps:
            tensors.append(step(tensors[i], tensors[j]))
        return tensors[2:]

    return program


def inputs():
    return [torch.randn(4, 4), torch.randn(4, 4).t()]


@pytest.mark.parametrize("count", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_views_and_writes(count):
    torch.manual_seed(0)
    refused = 0
    for seed in range(count):
        program = generated(seed)
        try:
            assert_agrees(program, *lowered_program(program, inputs()), inputs())
        except LoweringError:
            refused += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert refused < count / 5
