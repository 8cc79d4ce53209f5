"""Values on which a kernel can lose what eager keeps, and a comparison that allows for what eager
loses too.
"""

import torch


def _with_one(x, value):
    """Away from the first element, which a kernel may treat specially."""
    places = torch.arange(x.numel()).view(x.shape)
    return x.masked_fill(
        places == x.numel() // 2, torch.tensor(value, dtype=torch.double).to(x.dtype)
    )


HARD_VALUES = {
    "huge": lambda x: x * 1e20,
    "tiny": lambda x: x * 1e-25,
    "constant": lambda x: torch.full_like(x, 1234.567),
    "a large mean": lambda x: x + 1e5,
    "infinities": lambda x: torch.where(x.abs() > x.abs().median(), x * torch.inf, x),
    "one infinity": lambda x: _with_one(x, -torch.inf),
    "one NaN": lambda x: _with_one(x, torch.nan),
    "one outlier": lambda x: _with_one(x, 1e15),
}
RELATIVE_ERROR = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.bfloat16: 0.03,
    torch.float16: 0.004,
}


def hardened(x, kind):
    """A tensor of floats with such values, in the same layout."""
    if not x.is_floating_point() or not x.numel() or 0 in x.stride():
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(HARD_VALUES[kind](x))


def _typical(sizes):
    """It stands for the terms that cancel in a small result.

    An outlier does not move a quartile.
    """
    return sizes[sizes > 0].quantile(0.75, interpolation="lower") if sizes.any() else 0


def assert_keeps_what_eager_keeps(found, eager, exact):
    """`exact` is eager's result in float64. Each element is near that or eager's, give or take
    eager's own error.
    """
    if eager.dtype not in RELATIVE_ERROR or not eager.numel():
        torch.testing.assert_close(found, eager, equal_nan=True)
        return
    relative, smallest = RELATIVE_ERROR[eager.dtype], torch.finfo(eager.dtype).tiny
    found, eager, exact = found.double(), eager.double(), exact.double()
    size, error = eager.nan_to_num(0, 0, 0).abs(), (eager - exact).nan_to_num(0, 0, 0).abs()
    allowed = relative * (size + _typical(size)) + 8 * (error + _typical(error)) + smallest
    is_near = [
        torch.isclose(found, x, 0, 0, equal_nan=True) | ((found - x).abs() <= allowed)
        for x in (eager, exact)
    ]
    wrong = ~(is_near[0] | is_near[1])
    if wrong.any():
        ours, theirs, right = (x[wrong][0].item() for x in (found, eager, exact))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.numel()} differ: {ours} for eager's {theirs}, exactly {right}"
        )
