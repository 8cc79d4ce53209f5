"""The table of op facts, against what the ops do."""

import pytest
import torch

from graphtap.graph import op_facts

aten = torch.ops.aten
X = torch.arange(8.0).view(2, 4)
CALLS = {
    "training": lambda a, b: (aten.native_batch_norm.default, X, None, None, a, b, True, 0.1, 1e-5),
    "evaluation": lambda a, b: (
        aten.native_batch_norm.default,
        X,
        None,
        None,
        a,
        b,
        False,
        0.1,
        1e-5,
    ),
    "declared": lambda a, b: (
        aten._native_batch_norm_legit.default,
        X,
        None,
        None,
        a,
        b,
        True,
        0.1,
        1e-5,
    ),
    "statistics alone": lambda a, b: (aten.batch_norm_update_stats.default, X, a, b, 0.1),
    "in place": lambda a, b: (aten.add_.Tensor, a, b),
    "pure": lambda a, b: (aten.add.Tensor, a, b),
}


@pytest.mark.parametrize("name", CALLS)
def test_what_is_written(name):
    pair = torch.ones(4), torch.ones(4)
    op, *args = CALLS[name](*pair)
    op(*args)
    changed = [id(tensor) for tensor in pair if not tensor.eq(1).all()]
    assert [id(tensor) for tensor in op_facts.written(op, args, {})] == changed


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten._unsafe_view.default, ([8],)),
        (aten.unsafe_split.Tensor, (1,)),
        (aten.t.default, ()),
        (aten.flip.default, ([0],)),
    ],
)
def test_what_is_a_view(op, args):
    result = op(X, *args)
    first = result[0] if isinstance(result, list) else result
    assert op_facts.facts_of(op).is_view == (first.data_ptr() == X.data_ptr())


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten._scaled_dot_product_flash_attention_for_cpu.default, (X[None, None],) * 3),
        (aten.bernoulli.p, (X, 0.5)),
        (aten.relu.default, (X,)),
    ],
)
def test_what_draws(op, args):
    before = torch.get_rng_state()
    op(*args)
    assert op_facts.draws(op, args, {}) != torch.equal(before, torch.get_rng_state())
