from functools import partial

import pytest
import torch
from backends.cpu.kernel_checks import (  # noqa: F401
    BEST_ISA,
    build,
    channels_last,
    check,
    check_sizes,
    every_isa,
    random,
    seeded,
    threads,
)
from compiler.plans import aten_calls, run_on_kernels
from torch.nn import functional

# The image's shape, the weight's, and the options.
IMAGES = {
    "stem": ((2, 3, 37, 30), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((1, 3, 32, 48), (40, 3, 16, 16), {"stride": 16}),
    "pointwise": ((2, 24, 9, 7), (70, 24, 1, 1), {}),
    "pointwise, strided": ((2, 24, 9, 7), (33, 24, 1, 1), {"stride": 2}),
    "pointwise, padded": ((1, 8, 3, 3), (5, 8, 1, 1), {"padding": 2}),
    "one pixel": ((1, 64, 1, 1), (16, 64, 3, 3), {"padding": 1}),
    "one channel": ((3, 1, 12, 12), (1, 1, 5, 5), {"padding": 2}),
    "uneven": (
        (3, 10, 21, 40),
        (17, 10, 2, 5),
        {"stride": (3, 1), "padding": (1, 4), "dilation": (2, 3)},
    ),
    "deep": ((1, 256, 6, 5), (40, 256, 3, 3), {"stride": 2, "padding": 1}),
    "large": ((2, 5, 50, 47), (9, 5, 3, 3), {"padding": 1}),
    "groups": ((2, 18, 11, 11), (57, 6, 3, 3), {"groups": 3, "padding": 1}),
    "winograd": ((2, 16, 30, 23), (37, 16, 3, 3), {"padding": 1}),
    "winograd, deep": ((1, 144, 7, 7), (48, 144, 3, 3), {"padding": 1}),
    "winograd, many blocks": ((1, 208, 24, 22), (16, 208, 3, 3), {"padding": (0, 3)}),
    "depthwise": ((2, 37, 20, 13), (37, 1, 3, 3), {"groups": 37, "padding": 1}),
    "depthwise, strided": (
        (1, 32, 15, 14),
        (32, 1, 3, 3),
        {"groups": 32, "padding": 1, "stride": 2},
    ),
    "depthwise, 5": ((1, 17, 9, 16), (17, 1, 5, 5), {"groups": 17, "padding": 2}),
    "depthwise, 5, strided": ((1, 17, 9, 33), (17, 1, 5, 5), {"groups": 17, "stride": 2}),
    "depthwise, 7": (
        (1, 8, 19, 15),
        (8, 1, 7, 7),
        {"groups": 8, "padding": (20, 3), "dilation": (3, 1)},
    ),
    "depthwise, shared by channels": (
        (1, 200, 3, 4),
        (200, 1, 3, 3),
        {"groups": 200, "padding": 1},
    ),
    "two filters a channel": ((1, 9, 8, 8), (18, 1, 3, 3), {"groups": 9}),
    "depthwise, tiny": ((1, 5, 1, 2), (5, 1, 3, 3), {"groups": 5, "padding": 3}),
    "depthwise, wide": (
        (2, 21, 19, 22),
        (21, 1, 5, 7),
        {"groups": 21, "padding": (2, 7), "dilation": (1, 2)},
    ),
}
SIGNALS = {
    "signal": ((2, 20, 300), (33, 20, 3), {"padding": 1, "stride": 2}),
    "waveform": ((2, 1, 1000), (24, 1, 10), {"stride": 5}),
    "stereo": ((2, 2, 100), (8, 2, 9), {"padding": 4}),
    "depthwise signal": ((2, 20, 50), (20, 1, 4), {"groups": 20, "padding": 3}),
}


def layer(weight, options):
    return partial(functional.conv2d if len(weight) == 4 else functional.conv1d, **options)


@every_isa
@pytest.mark.parametrize("freeze", [False, True])
def test_convolutions(isa, freeze):
    cases = {}
    for name, (image, weight, options) in (IMAGES | SIGNALS).items():
        if len(image) == 4:
            cases[name, "channels last"] = (
                layer(weight, options),
                channels_last(*image),
                random(*weight),
            )
        if image[1] < 8 or isa == BEST_ISA:
            cases[name] = (layer(weight, options), random(*image), random(*weight))
    check(cases, isa=isa, freeze=freeze)


def block(x, weight, bias, mean, variance, *, groups):
    y = functional.conv2d(functional.pad(x, (2, 0, 0, 2)), weight, bias, groups=groups)
    return (functional.batch_norm(y, mean, variance) + x).clamp(0, 6)


@pytest.mark.parametrize("channels, groups", [(32, 1), (24, 1), (32, 2), (24, 24)])
def test_a_padded_block_is_one_step(channels, groups):
    weights = (
        random(channels, channels // groups, 3, 3) / 8,
        random(channels),
        random(channels),
        random(channels).exp(),
    )
    plan = check(
        {"block": (partial(block, groups=groups), channels_last(2, channels, 18, 17), *weights)},
        freeze=True,
    )
    assert len(str(plan).splitlines()[:-1]) == 1


def test_pads():
    def padded(pads, value=0.0):
        convolve = functional.conv2d if len(pads) > 2 else functional.conv1d
        return lambda x, weight: convolve(functional.pad(x, pads, value=value), weight, padding=1)

    cases = {
        "signal": (padded((3, 1)), random(2, 4, 9), random(5, 4, 3)),
        "across only": (padded((3, 1, 0, 0)), random(2, 4, 9, 9), random(5, 4, 3, 3)),
        "not zeros": (padded((1, 1, 1, 1), 2.0), random(2, 4, 9, 9), random(5, 4, 3, 3)),
        "cropped": (padded((-1, 2, 1, -2)), random(2, 4, 9, 9), random(5, 4, 3, 3)),
        "channels": (padded((0, 0, 1, 0, 1, 0)), random(2, 3, 9, 9), random(5, 4, 3, 3)),
    }
    check(cases, on_aten=["constant_pad_nd"])


@pytest.mark.parametrize("freeze", [False, True])
def test_nan_and_infinity_reach_only_their_windows(freeze):
    cases = {}
    for name in ("stem", "winograd", "depthwise", "depthwise, wide"):
        image, weight, options = IMAGES[name]
        x = channels_last(*image)
        x[0, 0, 0, 0], x[0, 1, 9, 6], x[1, 2, -1, -1] = torch.inf, torch.nan, -torch.inf
        cases[name] = (layer(weight, options), x, random(*weight))
    check(cases, freeze=freeze)


@pytest.mark.parametrize(
    ("name", "freeze"),
    [("stem", True), ("one pixel", False), ("winograd", False), ("depthwise", False)],
)
def test_an_infinite_weight_on_the_padding_is_left_to_aten(name, freeze):
    image, shape, options = IMAGES[name]
    weight = random(*shape)
    weight[-1, -1, 0, 0] = -torch.inf
    check(
        {name: (layer(shape, options), channels_last(*image), weight)}, freeze=freeze, gives_up=True
    )


def test_an_infinite_weight_in_a_chain_is_left_to_aten():
    def function(x, first, second):
        return functional.conv2d(functional.conv2d(x, first).relu(), second, padding=2).relu()

    inputs = channels_last(1, 8, 64, 64), random(8, 8, 1, 1), random(8, 8, 5, 5)
    with threads(1):
        assert "chain" in str(check({"finite": (function, *inputs)}))
        inputs[2][3, 1, 0, 0] = torch.inf
        check({"infinite": (function, *inputs)}, gives_up=True)


def gradients(gradient, x, weight, *, wanted, stride=1, padding=0, dilation=1):
    options = ([n] * (x.ndim - 2) if isinstance(n, int) else n for n in (stride, padding, dilation))
    found = torch.ops.aten.convolution_backward(
        gradient, x, weight, weight.shape[:1], *options, False, [0], 1, wanted
    )
    return [result for result, asked in zip(found, wanted) if asked]


@every_isa
def test_gradients(isa):
    cases = {}
    for name, (image, weight, options) in (IMAGES | SIGNALS).items():
        if "groups" not in options and (isa == BEST_ISA or name in ("stem", "winograd", "large")):
            x, w = random(*image), random(*weight)
            of_input = "stride" not in options and name not in (
                "pointwise, padded",
                "winograd, many blocks",
            )
            function = partial(gradients, wanted=[of_input, True, isa == BEST_ISA], **options)
            cases[name] = (function, random(*layer(weight, options)(x, w).shape), x, w)
    check(cases, isa=isa)


def test_an_infinite_gradient_beside_the_padding_is_left_to_aten():
    gradient = random(2, 16, 9, 9)
    gradient[0, 3, 0, 0] = torch.inf
    function = partial(gradients, wanted=[False, True, False], padding=1)
    check(
        {"corner": (function, gradient, random(2, 16, 9, 9), random(16, 16, 3, 3))}, gives_up=True
    )


def test_an_infinite_weight_in_the_gradient_of_the_input_is_left_to_aten():
    weight = random(16, 16, 3, 3)
    weight[2, 3, 0, 0] = torch.inf
    function = partial(gradients, wanted=[True, False, False], padding=1)
    check({"corner": (function, random(2, 16, 9, 9), random(2, 16, 9, 9), weight)}, gives_up=True)


def uneven_images():
    """Each has outputs that are far smaller than others in their tile."""
    images = {}
    for name, place, value in [
        ("no data", (0, slice(None), 6, 6), -9999.0),
        ("huge, in one channel", (1, 3, 9, 2), 1e20),
        ("in a corner", (1, 3, -1, -1), 1e6),
        ("a column", (..., 5), 1e8),
        ("zeros", (..., slice(3, 9), slice(2, 11)), 0.0),
        ("scattered", (..., slice(None, None, 5), slice(None, None, 7)), -9999.0),
    ]:
        images[name] = channels_last(2, 32, 14, 19)
        images[name][place] = value
    images["a faint half"] = channels_last(2, 32, 14, 19)
    images["a faint half"][..., 9:] *= 1e-20
    return images


def assert_close_by_window(found, function, x, weight, label):
    """Each output's error is small beside the products that it sums."""
    error = (found - function(x.double(), weight.double())).abs()
    assert (error <= 2e-5 * function(x.abs(), weight.abs())).all(), label


@every_isa
@pytest.mark.parametrize("freeze", [False, True])
def test_an_outlier_reaches_only_its_windows(isa, freeze):
    def forward(x, weight):
        return functional.conv2d(x, weight, padding=1)

    def backward(gradient, weight):
        x = gradient.new_empty(2, 32, 16, 21)
        return gradients(gradient, x, weight.transpose(0, 1), wanted=[True, False, False])[0]

    images, weight = uneven_images(), random(32, 32, 3, 3)
    cases = {name: (x, weight) for name, x in images.items()}
    shift = torch.zeros(32, 32, 3, 3)
    shift[..., 2, 2] = torch.eye(32)
    units = torch.tensor([1e6, *[1.0] * 31]).view(32, 1, 1)
    cases["beside a channel in other units"] = (
        channels_last(2, 32, 14, 19).mul_(units),
        weight / units,
    )
    cases["beside a channel in other units"][0][0, 1:, 6, 6] = -9999
    for function in (forward, backward):
        plan = build(
            lambda *inputs, f=function: (f(*inputs),),
            cases["no data"],
            isa=isa,
            frozen=[1] * freeze,
        )
        assert not aten_calls(plan) and "winograd" in plan.source
        for label, inputs in cases.items():
            assert_close_by_window(run_on_kernels(plan, *inputs)[0], function, *inputs, label)
        (shifted,) = run_on_kernels(plan, images["no data"], shift)
        torch.testing.assert_close(
            shifted, function(images["no data"], shift), rtol=1e-5, atol=1e-4
        )


def test_uneven_images_give_the_same_bits_on_any_number_of_threads():
    def block(x, weight, bias):
        return functional.conv2d(x, weight, bias, padding=1).relu()

    check(
        {name: (block, x, random(40, 32, 3, 3), random(40)) for name, x in uneven_images().items()}
    )


def test_the_rest_is_left_to_aten():
    strided = partial(gradients, wanted=[True, True, True], stride=2)
    cases = {
        "transposed": (functional.conv_transpose2d, random(1, 4, 5, 5), random(4, 3, 3, 3)),
        "volume": (functional.conv3d, random(1, 4, 5, 5, 5), random(3, 4, 3, 3, 3)),
        "blur": (partial(functional.conv2d, groups=3), random(1, 3, 50, 50), random(3, 1, 3, 3)),
        "no images": (functional.conv2d, random(0, 4, 5, 5), random(8, 4, 3, 3)),
        "strided gradient": (strided, random(1, 8, 2, 2), random(1, 4, 5, 5), random(8, 4, 3, 3)),
    }
    check(cases, on_aten=["convolution"] * 4 + ["convolution_backward"])


def test_sizes_vary():
    def network(x, stem, plain, depthwise):
        x = functional.conv2d(functional.conv2d(x, stem, stride=2, padding=2), plain, padding=1)
        return functional.conv2d(x, depthwise, padding=1, groups=32)

    weights = torch.randn(16, 3, 5, 5), torch.randn(32, 16, 3, 3), torch.randn(32, 1, 3, 3)
    sizes = [(2, 21, 26), (4, 4, 3), (3, 64, 37)]
    check_sizes(
        network, lambda n, *area: (torch.randn(n, 3, *area), *weights), sizes, frozen=(1, 2, 3)
    )
