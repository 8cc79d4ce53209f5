from functools import partial

import torch
from backends.cpu.kernel_checks import channels_last, check, check_sizes, every_isa, random, seeded  # noqa: F401
from torch.nn import functional

WINDOWS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (2, 5), "stride": (3, 1), "padding": (1, 2)},
    {"kernel_size": 3, "stride": 3, "padding": 1, "ceil_mode": True},
    {"kernel_size": 4, "stride": 3, "ceil_mode": True},
    {"kernel_size": 1},
]


def awkward_image():
    """With ties, NaNs, and windows of nothing but minus infinity."""
    x = channels_last(3, 21, 17, 20).round_()
    x[0, :, :6, :6], x[1, 3, 4:6, 4:7], x[2, 20, -1, -1] = -torch.inf, torch.nan, torch.inf
    return x


def max_pool_and_gradient(x, *, kernel_size, stride=(), padding=0, dilation=1, ceil_mode=False):
    options = kernel_size, stride, padding, dilation, ceil_mode
    pooled, indices = torch.ops.aten.max_pool2d_with_indices(x, *options)
    return (
        pooled,
        indices,
        torch.ops.aten.max_pool2d_with_indices_backward(pooled, x, *options, indices),
    )


@every_isa
def test_max_pool(isa):
    cases = {}
    for n, window in enumerate(
        [*WINDOWS, {"kernel_size": 3, "stride": 1, "padding": 1, "dilation": (2, 3)}]
    ):
        cases[n] = (partial(functional.max_pool2d, **window), awkward_image())
        cases[n, "indices"] = (partial(max_pool_and_gradient, **window), awkward_image())
    check(cases, isa=isa)


@every_isa
def test_average_pool(isa):
    divisors = [{}, {"count_include_pad": False}, {"divisor_override": 5}]
    cases = {
        (n, *divisor): (partial(functional.avg_pool2d, **window, **divisor), awkward_image())
        for n, window in enumerate(WINDOWS)
        for divisor in divisors
    }
    check(cases, isa=isa)


def test_gradient_follows_indices_outside_their_windows():
    def backward(gradient, x, indices):
        return torch.ops.aten.max_pool2d_with_indices_backward(
            gradient, x, 2, 2, 0, 1, False, indices
        )

    check(
        {
            "anywhere": (
                backward,
                random(2, 20, 3, 3),
                random(2, 20, 6, 6),
                torch.randint(36, (2, 20, 3, 3)),
            )
        }
    )


def test_other_layouts_and_ranks():
    cases = {
        "planar": (partial(max_pool_and_gradient, kernel_size=3), random(2, 8, 9, 10)),
        "signal": (partial(functional.avg_pool1d, kernel_size=3), random(2, 8, 30)),
        "no batch": (partial(functional.max_pool2d, kernel_size=2), random(8, 6, 6)),
        "one channel": (partial(functional.avg_pool2d, kernel_size=2), random(2, 1, 6, 6)),
    }
    check(cases, on_aten=["max_pool2d_with_indices"])


def test_sizes_vary():
    sizes = [(2, 8, 11, 14), (3, 40, 4, 5), (5, 17, 33, 30)]
    check_sizes(
        lambda x: functional.max_pool2d(x, 3, 2, 1), lambda *shape: (torch.randn(shape),), sizes
    )
