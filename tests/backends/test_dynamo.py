"""torch.compile(model, backend="graphtap")."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiler.plans import plans_built, restarts
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::graphtap.errors.GraphtapWarning")


def language_model():
    layers = nn.Embedding(50, 24), nn.LayerNorm(24), nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 5)
    return nn.Sequential(*layers, nn.Flatten(0, 1)), lambda n: torch.randint(50, (n, n + 9))


def image_model():
    layers = (
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1),
    )
    return nn.Sequential(*layers, nn.Flatten()), lambda n: torch.randn(n, 3, 2 * n + 6, 4 * n + 10)


@pytest.mark.parametrize(
    "build", [language_model, pytest.param(image_model, marks=pytest.mark.slow)]
)
def test_training_and_inference_at_varying_sizes(build):
    torch.manual_seed(0)
    torch.compiler.reset()
    theirs, batch = build()
    ours = copy.deepcopy(theirs)
    compiled = torch.compile(ours, backend="graphtap", dynamic=True, fullgraph=True)
    with plans_built() as plans, restarts() as left_to_aten:
        for n in (4, 7, 2):
            x = batch(n)
            for model in (compiled, theirs):
                y = model(x)
                F.cross_entropy(y, torch.arange(len(y)) % 5).backward()
            torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
            torch.testing.assert_close(
                [p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()]
            )
        with torch.no_grad():
            torch.testing.assert_close(compiled.eval()(x), theirs.eval()(x))
    assert len(plans) >= 3 and all(plan.source for plan in plans) and not left_to_aten
