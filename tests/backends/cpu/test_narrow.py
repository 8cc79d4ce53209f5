"""Matrix products whose weights are 16-bit floats, or integers of 8 or 4 bits."""

import gc
from functools import partial

import pytest
import torch
from backends.cpu.kernel_checks import (  # noqa: F401
    BEST_ISA,
    assert_close,
    build,
    check,
    check_sizes,
    every_isa,
    random,
    seeded,
)
from compiler.plans import aten_calls, plans_built, run_on_kernels, steps
from torch.nn import functional

import graphtap
from graphtap.backends.cpu.ops import convolution, narrow
from graphtap.compiler import sharing

# Rows, depth and columns: around the sizes of a tile, a cell, a panel and a block.
SIZES = [(1, 64, 32), (3, 37, 45), (2, 1100, 70), (7, 9, 5), (31, 2077, 33), (210, 40, 100)]
GROUPED_SIZES = [(1, 64, 45, 32), (3, 1152, 70, 384), (13, 24, 5, 8), (200, 1056, 33, 32)]
live_and_frozen = pytest.mark.parametrize("freeze", [False, True])


@pytest.fixture(autouse=True)
def no_matrix_unit(monkeypatch):
    for module in (narrow, convolution):
        monkeypatch.setattr(module, "has_matrix_unit", lambda: False)


def integers(*shape, low=-128, high=127, dtype=torch.int8):
    """Off any alignment. Small ones in a float dtype have exact sums, in whatever order."""
    size = torch.Size(shape).numel()
    memory = torch.full((size + 6,), torch.nan if dtype.is_floating_point else 99, dtype=dtype)
    return memory[3 : 3 + size].view(shape).copy_(torch.randint(low, high + 1, shape))


def small(*shape, dtype):
    return integers(*shape, low=-3, high=3, dtype=dtype)


def dequantize(values, scales, zeros=None):
    """In the ops that torchao uses."""
    grouped = values.view(*scales.shape, -1).to(scales.dtype)
    if zeros is not None:
        grouped = grouped - zeros.unsqueeze(-1).to(scales.dtype)
    return (grouped * scales.unsqueeze(-1)).view(values.shape)


def weight_only(x, *weight):
    return functional.linear(x, dequantize(*weight))


def both_quantized(x, x_scales, x_zeros, *weight):
    return functional.linear(dequantize(x, x_scales, x_zeros), dequantize(*weight))


def quantized(lines, depth, group, *, bits=8, dtype=torch.int8, is_symmetric=False):
    low = -(2 ** (bits - 1)) if dtype is torch.int8 else 0
    span = {"low": low, "high": low + 2**bits - 1, "dtype": dtype}
    zeros = integers(lines, depth // group, **span)
    return integers(lines, depth, **span), random(lines, depth // group), zeros * (not is_symmetric)


def kernels(plan):
    return [name for name in ("gemm_narrow", "gemm_integer", "gemm") if f"{name}(" in plan.source]


def half_cases(dtype):
    cases = {}
    for m, k, n in SIZES:
        x = small(m, k, dtype=dtype)
        cases[dtype, "[n, k]", m] = (functional.linear, x, small(n, k, dtype=dtype))
        cases[dtype, "[k, n]", m] = (torch.mm, x.clone(), small(k, n, dtype=dtype))
    cases[dtype, "batches"] = (torch.bmm, small(3, 5, 9, dtype=dtype), small(3, 9, 7, dtype=dtype))
    return cases


def integer_cases():
    cases = {}
    for m, k, n in SIZES:
        unsigned = integers(m, k, low=0, high=255, dtype=torch.uint8)
        cases["signed", m] = (torch._int_mm, integers(m, k), integers(k, n))
        if accepts_unsigned_rows():
            cases["unsigned", m] = (torch._int_mm, unsigned, integers(n, k).t())
    extreme = torch.tensor([[-128], [127]], dtype=torch.int8).repeat(1, 300)
    cases["nothing saturates"] = (torch._int_mm, extreme, extreme.clone().t())
    return cases


def accepts_unsigned_rows():
    try:
        torch._int_mm(torch.ones(1, 1, dtype=torch.uint8), torch.ones(1, 1, dtype=torch.int8))
    except RuntimeError:
        return False
    return True


def scaled_cases():
    cases = {}
    for index, (m, k, n, group) in enumerate([*GROUPED_SIZES, (5, 37, 40, 37)]):
        for bits in (4, 8):
            dtype = (torch.int8, torch.uint8)[index == 2]
            options = {"bits": bits, "dtype": dtype, "is_symmetric": index in (0, 3)}
            cases["weights", m, bits] = (
                weight_only,
                random(m, k),
                *quantized(n, k, group, **options),
            )
            rows = quantized(m, k, k, dtype=dtype)
            cases["both", m, bits] = (both_quantized, *rows, *quantized(n, k, group, **options))
    for m, k, n in SIZES[1:4]:
        cases["cast", m] = (lambda x, w: x @ w.float(), random(m, k), integers(k, n))
    return cases


def check_every_kind(isa, freeze):
    cases = half_cases(torch.bfloat16) | half_cases(torch.float16)
    plan = check(cases | integer_cases() | scaled_cases(), isa=isa, freeze=freeze)
    assert kernels(plan) == ["gemm_narrow", "gemm_integer"]


@live_and_frozen
def test_every_kind_of_weight(freeze):
    check_every_kind(BEST_ISA, freeze)


@pytest.mark.slow
@every_isa
@live_and_frozen
@pytest.mark.parametrize("flags", ["", "-DGT_NO_EXTENSIONS"])
def test_every_instruction_set(isa, freeze, flags, monkeypatch):
    monkeypatch.setenv("GRAPHTAP_CXXFLAGS", flags)
    check_every_kind(isa, freeze)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_are_float32s_rounded_once(dtype):
    inputs = [random(*shape).to(dtype) for shape in [(2, 300), (20, 300), (45, 300), (45,)]]

    def layer(few, many, weight, bias):
        return tuple(functional.linear(x, weight, bias).relu() for x in (few, many))

    plan = build(layer, inputs, frozen=[2, 3])
    assert len(steps(plan)) == 2
    for found, exact in zip(run_on_kernels(plan, *inputs), layer(*(x.double() for x in inputs))):
        assert found.dtype is dtype
        torch.testing.assert_close(
            found.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-4
        )


@live_and_frozen
def test_values_that_are_not_finite(freeze):
    cases = {}
    for rows in (3, 20):
        for dtype in (torch.bfloat16, torch.float16):
            x, weight = small(rows, 37, dtype=dtype), small(45, 37, dtype=dtype)
            x[1, 36], weight[2, 0], weight[44, 36] = torch.inf, torch.nan, -torch.inf
            cases[dtype, rows] = (functional.linear, x, weight)
        x, (values, scales, zeros) = random(rows, 64), quantized(45, 64, 32, bits=4)
        x[1, 5], scales[2, 0], scales[3, 1] = torch.inf, torch.nan, torch.inf
        cases["scaled", rows] = (weight_only, x, values, scales, zeros)
    # Without AVX-512 BF16, oneDNN multiplies the last of an odd row by a zero as well.
    with torch.backends.mkldnn.flags(enabled=False):
        check(cases, freeze=freeze)


@pytest.mark.skipif(BEST_ISA == "portable", reason="it sums in float32")
@pytest.mark.parametrize("side", [1, 4])
def test_integer_sums_give_up_on_an_infinite_scale(side):
    inputs = [*quantized(3, 64, 64), *quantized(45, 64, 32, bits=4)]
    inputs[side][2, 0] = torch.inf
    check({"infinite": (both_quantized, *inputs)}, gives_up=True)


def test_other_spellings_of_dequantisation():
    values, scales, zeros = quantized(40, 64, 64)

    def in_integers(x, values, scales, zeros):
        return x @ (scales * (values.int() - zeros.int()).float()).t()

    def groups_down(x, values, scales):
        return x @ (values.view(4, 16, 40) * scales).view(64, 40)

    cases = {
        "in integers": (in_integers, random(3, 64), values, scales, zeros),
        "numbers": (lambda x, w: x @ ((w.float() - 8) * 0.1), random(3, 64), integers(64, 40)),
        "groups down": (groups_down, random(3, 64), integers(64, 40), random(4, 1, 40)),
        "one op": (torch._weight_int8pack_mm, random(3, 64), integers(40, 64), random(40).clone()),
    }
    # ATen's kernel for the last needs aligned memory.
    cases["one op"] = (cases["one op"][0], *(x.clone() for x in cases["one op"][1:]))
    for freeze in (False, True):
        assert kernels(check(cases, freeze=freeze)) == ["gemm_narrow"]


def test_what_only_resembles_dequantisation():
    values, scales, zeros = quantized(40, 64, 64)
    weights = {
        "wraps": lambda v, s, z: (v - z) * s,
        "rounds": lambda v, s, z: (v * s).bfloat16().float(),
        "truncates": lambda v, s, z: (v * s).int().float(),
        "shifts afterwards": lambda v, s, z: v * s - z,
        "by depth": lambda v, s, z: v * s.repeat(2, 1)[:64, 0],
        "a part": lambda v, s, z: (v * s)[1:],
    }
    cases = {
        name: (
            lambda x, *w, f=f: x @ f(*w).t(),
            random(3, 64),
            *(x.clone() for x in (values, scales, zeros)),
        )
        for name, f in weights.items()
    }
    check(cases)


def test_a_long_formula_for_a_weight_is_not_searched_whole():
    def layer(x, weight):
        for _ in range(40):
            weight = weight * weight
        return x @ weight

    check({"squares": (layer, random(3, 8), integers(8, 8, low=-1, high=1, dtype=torch.float32))})


def test_quantised_weights_of_a_bfloat16_model():
    values, scales, zeros = quantized(45, 64, 32, bits=4)
    inputs = [random(2, 64), random(20, 64), scales]
    inputs = [*(x.bfloat16() for x in inputs), values, zeros]

    def layer(few, many, scales, values, zeros):
        return tuple(weight_only(x, values, scales, zeros) for x in (few, many))

    plan = build(layer, inputs, frozen=[2, 3, 4])
    assert len(steps(plan)) == 2
    for found, eager in zip(run_on_kernels(plan, *inputs), layer(*inputs)):
        torch.testing.assert_close(found, eager, rtol=0, atol=2**-7 * eager.abs().max().item())


def test_scales_and_bias_are_the_epilogue_of_an_integer_product():
    def layer(x, weight, by_row, by_column, bias):
        return torch._int_mm(x, weight.t()) * by_row * by_column + bias

    case = (layer, integers(9, 50), integers(45, 50), random(9, 1), random(45), random(45))
    assert len(steps(check({"layer": case}, freeze=True))) == 1


def test_integer_ops_after_a_product():
    def after(x, weight):
        product = torch._int_mm(x, weight)
        return product // 7, (product - 5).clamp(min=0), (product > 0).int(), product.to(torch.int8)

    check({"integers": (after, integers(9, 50), integers(50, 45))})


def convolution_case(image, weight, dtype=torch.bfloat16, **options):
    """Both are channels-last. Sums of so few ones and zeros are exact in 16 bits."""
    x, w = (
        integers(*shape, low=-1, high=1, dtype=dtype).movedim(-1, 1) for shape in (image, weight)
    )
    return (partial(functional.conv2d if len(image) == 4 else functional.conv1d, **options), x, w)


@live_and_frozen
def test_convolution(freeze):
    cases = {
        "padded": convolution_case((2, 9, 11, 17), (40, 3, 3, 17), padding=1),
        "two blocks": convolution_case((1, 7, 7, 131), (9, 3, 3, 131), padding=(2, 0), stride=2),
        "dilated": convolution_case((1, 9, 8, 24), (33, 2, 3, 24), padding=3, dilation=2),
        "one tap": convolution_case((3, 5, 5, 130), (8, 1, 1, 130), torch.float16, stride=2),
        "one pixel": convolution_case((1, 3, 3, 20), (45, 3, 3, 20)),
        "signal": convolution_case((2, 50, 33), (20, 5, 33), torch.float16, padding=2),
    }
    assert "gt::conv(" not in check(cases, freeze=freeze).source


def test_convolution_gives_up_if_padding_meets_an_infinite_weight():
    case = convolution_case((1, 5, 5, 17), (40, 3, 3, 17), padding=1)
    case[2][35, 0, 0, 0] = torch.inf
    assert "conv_narrow" in check({"padded": case}, gives_up=True).source


@pytest.mark.parametrize(
    ("config", "kernel"),
    [
        (lambda q: q.Int8WeightOnlyConfig(), "gemm_narrow"),
        (lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)), "gemm_narrow"),
        (lambda q: q.Int8DynamicActivationInt8WeightConfig(), "gemm_integer"),
        pytest.param(
            lambda q: q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerGroup(32)),
            "gemm_integer",
            marks=pytest.mark.skipif(BEST_ISA == "portable", reason="it sums in float32"),
        ),
    ],
)
@torch.no_grad()
def test_torchao(config, kernel):
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(64, 45))
    quantization.quantize_(model, config(quantization))
    fast, x = graphtap.compile(model, freeze=True), torch.randn(5, 64)
    x[1], x[2] = 0, x[2].abs() * 1e6
    with plans_built() as plans:
        results = [fast(x) for _ in range(3)]
    assert [(kernels(plan), aten_calls(plan)) for plan in plans] == [([kernel], [])]
    for found, expected in zip(results[-1], model(x)):
        assert_close(found, expected)


def test_sizes_vary():
    weight = quantized(45, 64, 32, bits=4)
    sizes = [(5,), (2,), (200,)]
    check_sizes(both_quantized, lambda m: (*quantized(m, 64, 64), *weight), sizes, frozen=[3, 4, 5])

    def make(rows, depth):
        return small(rows, depth, dtype=torch.bfloat16), small(depth, 9, dtype=torch.bfloat16)

    check_sizes(torch.mm, make, [(5, 7), (2, 30), (40, 3), (3, 0)])


def test_large_products_are_left_to_a_matrix_unit(monkeypatch):
    monkeypatch.setattr(narrow, "has_matrix_unit", lambda: True)
    inputs = [small(*shape, dtype=torch.bfloat16) for shape in [(1, 200), (200, 200), (200, 200)]]
    plan = build(lambda few, many, weight: (few @ weight, many @ weight), inputs)
    assert aten_calls(plan) == ["mm.default"] and kernels(plan) == ["gemm_narrow"]


def test_plans_share_one_copy_of_two_values_to_a_byte():
    def packed_bytes():
        gc.collect()
        return sum(x.nbytes for x in sharing._alive.values())

    def run(rows):
        inputs = (random(rows, 256), *weight)
        plan = build(lambda *xs: (weight_only(*xs),), inputs, frozen=[1, 2, 3])
        torch.testing.assert_close(plan(*inputs)[0], weight_only(*inputs), rtol=0, atol=1e-3)
        return plan

    before, weight = packed_bytes(), quantized(128, 256, 32, bits=4, is_symmetric=True)
    plans = [run(1), run(20)]
    header, column_sums = 64, 128 * 4
    expected = header + weight[0].numel() // 2 + weight[1].nbytes + column_sums
    assert packed_bytes() - before == expected
    weight[0].data[5, 77] ^= 1  # which no version counter shows
    plans.append(run(2))
    plans.clear()
    assert packed_bytes() == before
