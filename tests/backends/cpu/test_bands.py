from functools import partial

import pytest
import torch
from backends.cpu.kernel_checks import (  # noqa: F401
    assert_close,
    build,
    channels_last,
    check,
    check_sizes,
    every_isa,
    random,
    seeded,
    threads,
)
from torch.nn import functional


@pytest.fixture(autouse=True)
def planned_for_one_thread():
    """Which chains whatever can be. `check` still runs the plan on several."""
    with threads(1):
        yield


def chains(plan):
    return str(plan).count(" = chain(")


def bottleneck(x, expand, depthwise, project, **options):
    y = functional.conv2d(x, expand).relu()
    return functional.conv2d(
        functional.conv2d(y, depthwise, groups=len(depthwise), **options).relu(), project
    )


def weights(channels, wide, *window):
    return random(wide, channels, 1, 1), random(wide, 1, *window), random(channels, wide, 1, 1)


# The image's shape, the channels between stages, the window, and its options.
BLOCKS = {
    "many bands": ((1, 8, 90, 41), 70, (3, 3), {"padding": 1}),
    "strided": ((2, 8, 75, 40), 40, (3, 3), {"padding": 1, "stride": 2}),
    "bands across images": ((37, 8, 9, 8), 72, (5, 5), {}),
    "rows that no window meets": ((3, 8, 71, 50), 48, (2, 1), {"stride": (5, 1)}),
    "rows of padding alone": ((2, 8, 3, 700), 64, (3, 3), {"padding": (5, 1)}),
    "dilated": ((1, 8, 40, 130), 64, (3, 3), {"padding": (2, 1), "dilation": (6, 1)}),
    "fewer rows than threads": ((1, 8, 2, 30), 24, (3, 3), {"padding": 1}),
}


@every_isa
@pytest.mark.parametrize("freeze", [False, True])
def test_a_bottleneck_is_one_step(isa, freeze):
    cases = {
        name: (
            partial(bottleneck, **options),
            channels_last(*image),
            *weights(image[1], wide, *window),
        )
        for name, (image, wide, window, options) in BLOCKS.items()
    }
    assert chains(check(cases, isa=isa, freeze=freeze)) == len(cases)


def test_other_stages():
    def stem(x, weight):
        return functional.max_pool2d(
            functional.conv2d(x, weight, stride=2, padding=3).relu(), 3, 2, 1, ceil_mode=True
        )

    def signal(x, weight):
        for _ in range(10):
            x = functional.conv1d(x, weight / 4, padding=2, groups=2)
        return x

    cases = {
        "stem": (stem, random(2, 3, 150, 131), random(40, 3, 7, 7)),
        "longer than a chain": (signal, random(2, 18, 2000), random(18, 9, 3)),
    }
    assert chains(check(cases, freeze=True)) == 3


def test_an_image_that_is_needed_whole_is_kept():
    def using(between, after=lambda y, z: z):
        def function(x, expand, depthwise, _):
            y = functional.conv2d(x, expand).relu()
            return after(y, functional.conv2d(between(y), depthwise, padding=1, groups=24))

        return function, channels_last(2, 8, 12, 12), *weights(8, 24, 3, 3)

    cases = {
        "returned": using(lambda y: y, lambda y, z: (y, z)),
        "in the next epilogue": using(lambda y: y, torch.add),
        "before its last op": using(torch.neg, lambda y, z: (y, z)),
        "transposed": using(lambda y: y.transpose(2, 3)),
        "cropped": using(lambda y: y[:, :, 1:]),
        "reshaped": using(lambda y: y.view(2, 24, 6, 24)),
    }
    assert not chains(check(cases))


def test_an_input_is_read_before_it_is_changed():
    def function(x, expand, depthwise, project):
        y = functional.conv2d(x, expand)
        x.mul_(2)
        return (functional.conv2d(functional.conv2d(y, depthwise, groups=24), project),)

    x, rest = channels_last(2, 8, 12, 12), weights(8, 24, 3, 3)
    plan, ours, theirs = build(function, (x, *rest)), x.clone(), x.clone()
    assert_close(plan(ours, *rest)[0], function(theirs, *rest)[0])
    assert chains(plan) and torch.equal(ours, theirs)


def test_sizes_vary():
    constants = [x.clone() for x in weights(8, 40, 3, 3)]
    sizes = [(2, 21, 26), (4, 4, 3), (3, 90, 37)]
    block = partial(bottleneck, padding=1, stride=2)
    plan = check_sizes(
        block, lambda n, *area: (torch.randn(n, 8, *area), *constants), sizes, frozen=(1, 2, 3)
    )
    assert chains(plan) == 1
