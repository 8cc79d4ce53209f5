"""Programs that are exported from one example, and then run on other inputs, as a deployed model
is.

Each function returns a program, its example, `dynamic`, and the later inputs.
"""

import torch
import torch.nn.functional as F
from torch import nn


def branch_on_a_value():
    return (
        (lambda x: x * 2 if x.sum() > 0 else x - 1),
        torch.ones(3),
        None,
        [torch.full((3,), 2.0), torch.full((3,), -3.0)],
    )


def number_read_with_item():
    return (lambda x: x / x.abs().max().item()), torch.ones(3), None, [torch.tensor([1.0, 2, 8])]


def loop_until_small():
    def program(x):
        while x.norm() > 1:
            x = x / 2
        return x

    return program, torch.full((3,), 4.0), None, [torch.full((3,), 100.0), torch.zeros(3)]


def early_exit():
    layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)).eval()

    def program(x):
        for layer in layers:
            if (x := layer(x)).abs().max() > 5:
                break
        return x

    return program, torch.ones(3), None, [torch.full((3,), 100.0), torch.zeros(3)]


def branch_on_a_size():
    program = lambda x: x[:4].sum(0) if len(x) > 4 else x.mean(0)
    return program, torch.randn(6, 2), {"x": ["rows", None]}, [torch.randn(9, 2), torch.randn(3, 2)]


def python_reads_a_count():
    return (
        (lambda x: x.sum() / max(len(x[x > 0]), 1)),
        torch.tensor([1.0, -1, 2]),
        None,
        [torch.ones(3)],
    )


def row_with_every_key_masked():
    program = lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=x[..., :1] > -5)
    padded = torch.randn(1, 1, 3, 4)
    padded[..., 2, 0] = -9
    return program, torch.randn(1, 1, 3, 4), None, [padded]


def confident_logits():
    program = lambda x: (
        F.logsigmoid(x)
        + F.binary_cross_entropy_with_logits(x, torch.ones_like(x), reduction="none") * 2
    )
    return program, torch.randn(3), None, [torch.tensor([-30.0, -20, 40])]


def floor_division_of_a_size():
    program = lambda x: x.sum() + (len(x) - 10) // 4 - (-len(x) // 4)
    return program, torch.randn(14), {"x": ["n"]}, [torch.randn(5), torch.randn(23)]


def maximum_of_nan():
    return (
        (lambda x: x.max(0).values),
        torch.randn(3, 2),
        None,
        [torch.tensor([[1.0, 2], [torch.nan, 0], [3, 1]])],
    )


def angle_on_the_negative_axis():
    return (
        (lambda x: torch.atan2(x[0], x[1])),
        torch.rand(2, 2),
        None,
        [torch.tensor([[0.0, 0], [-1, 0]])],
    )


def output_named_like_an_op():
    layer = nn.Linear(3, 3).eval()
    return (
        (lambda x: {"mean": layer(x).mean(0, keepdim=True) + x.mean()}),
        torch.randn(3),
        None,
        [torch.randn(3)],
    )


def segment_mean_with_repeats():
    program = lambda x: torch.zeros(3).scatter_reduce(
        0, x[0].long(), x[1], "mean", include_self=False
    )
    return (
        program,
        torch.tensor([[0.0, 1, 2], [1, -2, 3]]),
        None,
        [torch.tensor([[0.0, 0, 2], [5, 2, 3]])],
    )


def bin_of_a_float():
    return (lambda x: x // 0.1), torch.rand(4), None, [torch.tensor([1.0, 0.5, 2.0, -0.3])]


def small_rates():
    return (
        (lambda x: torch.stack([x.log1p() / x, x.expm1() / x])),
        torch.rand(3) + 0.5,
        None,
        [torch.tensor([1e-8, 1e-6, 3e-7])],
    )


def softplus_of_large_values():
    return (
        (lambda x: torch.stack([F.softplus(x), F.softplus(x, beta=10), torch.logaddexp(x, -x)])),
        torch.randn(3),
        None,
        [torch.tensor([100.0, -100, 15])],
    )


def adaptive_pool_at_another_size():
    program = lambda x: F.adaptive_avg_pool2d(x, 2)
    return (
        program,
        torch.randn(1, 2, 8, 8),
        {"x": [None, None, "height", "width"]},
        [torch.randn(1, 2, 12, 12), torch.randn(1, 2, 9, 11)],
    )


def order_of_equal_scores():
    program = lambda x: torch.cat(
        [x.argsort(descending=True, stable=True), x.argmax()[None], x.min(0).indices[None]]
    )
    return program, torch.randn(20), None, [(torch.arange(20) % 3).float()]
