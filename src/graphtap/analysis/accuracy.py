"""How far a result is from the one that was expected."""

import math

import torch
from torch import Tensor


def error_of(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, as a fraction of the largest finite magnitude expected.

    Integers must be equal.
    """
    if actual.shape != expected.shape and not (actual.numel() == 1 and expected.dim() == 0):
        return math.inf
    wide = torch.complex128 if expected.is_complex() else torch.float64
    got, wanted = actual.detach().to("cpu", wide).flatten(), expected.to("cpu", wide).flatten()
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    if same.all():
        return 0.0
    if (
        not (expected.is_floating_point() or expected.is_complex())
        or not wanted[~same].isfinite().all()
    ):
        return math.inf
    scale = float(wanted[wanted.isfinite()].abs().max()) or 1.0
    return float((got - wanted)[~same].abs().nan_to_num(math.inf, math.inf).max()) / scale
