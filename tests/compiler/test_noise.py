"""A plan's dropout takes the very numbers that eager's does, and leaves the generator alike."""

import threading

import pytest
import torch
import torch.nn.functional as F
from scenarios import as_in_eager

from graphtap import _C
from graphtap.runtime import noise


def aten_takes_numbers_one_by_one():
    ours, theirs = torch.Generator(), torch.Generator()
    torch.empty(1000).bernoulli_(0.5, generator=ours)
    torch.rand(1000, dtype=torch.float64, generator=theirs)
    return torch.equal(ours.get_state(), theirs.get_state())


pytestmark = pytest.mark.skipif(not aten_takes_numbers_one_by_one(), reason="MKL draws them here")


@pytest.fixture
def alone(monkeypatch):
    """Earlier tests may have left threads."""
    monkeypatch.setattr(noise, "is_alone", lambda: True)


def quickly(like, chance):
    return noise.draw_quickly(like, chance, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("used", [0, 1, 2, 622, 623, 624, 625])
def test_from_any_place_in_the_stream(dtype, used, alone):
    def sequence(bernoulli):
        torch.manual_seed(used)
        torch.rand(used)
        for count, chance in [(1, 0.5), (311, 0.9), (312, 1e-300), (313, 1 - 1e-16), (5000, 0.1)]:
            yield bernoulli(torch.empty(count, dtype=dtype), chance), torch.get_rng_state()
        yield torch.randn(3)

    expected = list(sequence(torch.ops.aten.bernoulli.p))
    torch.testing.assert_close(list(sequence(quickly)), expected, rtol=0, atol=0)


def test_other_cases_are_left_to_aten(alone):
    x = torch.empty(8, 8)
    for like, chance in [(x.T, 0.5), (x.double(), 0.5), (x[:0], 0.5), (x, 1.0), (x, torch.nan)]:
        assert quickly(like, chance) is None


def test_beside_another_thread_they_are_left_to_aten():
    found = []
    thread = threading.Thread(target=lambda: found.append(quickly(torch.empty(8), 0.5)))
    thread.start(), thread.join()
    assert found == [None]


def test_attention_with_dropout(alone, monkeypatch):
    def scenario(wrap):
        @wrap
        def step(x):
            F.scaled_dot_product_attention(x, x, x, dropout_p=0.25).sum().backward()
            return x.grad, torch.rand(3)

        return [step(torch.randn(1, 3, 50, 8, requires_grad=True)) for _ in range(3)]

    counts, draw_noise = [], _C.draw_noise
    monkeypatch.setattr(_C, "draw_noise", lambda *args: counts.append(args[2]) or draw_noise(*args))
    as_in_eager(scenario, hits=2)
    assert counts.count(3 * 50 * 50) == 2
