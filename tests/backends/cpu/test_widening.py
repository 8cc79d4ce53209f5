"""16-bit floats on the float32 kernels."""

from functools import partial

import pytest
import torch
from backends.cpu.kernel_checks import build, random, seeded  # noqa: F401
from compiler.plans import aten_calls, run_on_kernels
from torch.nn import functional

from graphtap.backends.cpu.ops import attention, convolution


@pytest.fixture(autouse=True)
def no_matrix_unit(monkeypatch):
    for module in (attention, convolution):
        monkeypatch.setattr(module, "has_matrix_unit", lambda: False)


def attend(q, k, v, mask):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, attn_mask=mask.expand(2, 3, 20, 20)
    )[0]


CASES = {
    "few columns": (functional.linear, (5, 40), (3, 40), (3,)),
    "shared weight": (lambda x, w: torch.bmm(x, w.expand(3, 9, 4)), (3, 5, 9), (9, 4)),
    "padded": (
        lambda x, w, c: functional.conv2d(functional.pad(x, (1, 0, 2, 0)), w, c),
        (2, 16, 15, 14),
        (24, 16, 3, 3),
        (24,),
    ),
    "depthwise signal": (partial(functional.conv1d, groups=20), (2, 20, 50), (20, 1, 4)),
    "max pool": (partial(functional.max_pool2d, kernel_size=3), (2, 5, 9, 9)),
    "average pool": (partial(functional.avg_pool2d, kernel_size=2), (2, 5, 9, 9)),
    "attention": (attend, *[(2, 3, 20, 8)] * 3, (2, 1, 20, 20)),
}


@pytest.mark.parametrize(
    ("dtype", "freeze"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, True)]
)
def test_results_are_float32s_rounded_once(dtype, freeze):
    tensors = [[random(*shape).to(dtype) for shape in shapes] for _, *shapes in CASES.values()]
    inputs, firsts = [x for some in tensors for x in some], {id(some[0]) for some in tensors}

    def results(*flat):
        rest = iter(flat)
        return tuple(
            function(*(next(rest) for _ in shapes)) for function, *shapes in CASES.values()
        )

    plan = build(
        results, inputs, frozen=[n for n, x in enumerate(inputs) if freeze and id(x) not in firsts]
    )
    assert not aten_calls(plan)
    ours, exactly = run_on_kernels(plan, *inputs), results(*(x.float() for x in inputs))
    for name, found, eager, exact in zip(CASES, ours, results(*inputs), exactly):
        assert (found.dtype, found.shape, found.stride()) == (
            eager.dtype,
            eager.shape,
            eager.stride(),
        ), name
        torch.testing.assert_close(found.float(), exact, rtol=2**-8, atol=1e-3, msg=name)
