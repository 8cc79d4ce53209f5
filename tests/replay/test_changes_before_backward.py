"""A caller writes to a tensor in place and then differentiates.

Autograd refuses exactly where it does in eager.
"""

import pytest
import torch
import torch.nn.functional as F
from scenarios import as_in_eager, outcome

PROGRAMS = {
    "layers": lambda x, c, a, b: F.layer_norm(F.gelu(x @ a) @ b, (4,)),
    "saved result": lambda x, c, a, b: ((x + c) @ a + b[0]).tanh(),
    "two terms": lambda x, c, a, b: x.sin() * a[0] + (c + 1) * b[0],
    "dropout": lambda x, c, a, b: F.dropout((x + c) * a[0]) + b[0],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_change_and_each_gradient(name):
    def gradients(result, leaves, wanted):
        if wanted == "second":
            (first,) = torch.autograd.grad(result.square().sum(), leaves[0], create_graph=True)
            return torch.autograd.grad(first.square().sum() / 100, leaves, allow_unused=True)
        return torch.autograd.grad(
            result.square().sum(), leaves if wanted == "all" else leaves[wanted]
        )

    def scenario(wrap):
        fast, results = wrap(PROGRAMS[name]), {}
        for changed in ("result", "input", "constant", "weight"):
            for wanted in ("all", 0, 2, "second"):
                x, a, b = leaves = [
                    torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (3, 4, 4)
                ]
                given, constant = x * 1, torch.randn(3, 4, dtype=torch.float64)
                result = fast(given, constant, a, b)
                {"result": result, "input": given, "constant": constant, "weight": a.detach()}[
                    changed
                ].mul_(2)
                results[changed, wanted] = outcome(gradients, result, leaves, wanted)
        return results

    as_in_eager(scenario, hits=15)
