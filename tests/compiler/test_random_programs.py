"""Random chains of views, pointwise ops, reductions and products, which is where fusion could go
wrong.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from compiler.plans import check, compile_strictly, plan_for, trace

SIZES = [(4, 6, 20), (3, 17, 32), (2, 5, 7), (16, 48, 96)]


def regrouped(x, r):
    if x.ndim < 2:
        return x[None]
    dim = r.randrange(x.ndim - 1)
    return x.flatten(dim, dim + 1)


def sliced(x, r):
    dim = r.randrange(x.ndim)
    return x[
        (slice(None),) * dim
        + (r.choice([slice(1, None), slice(None, None, 2), slice(-2, None), slice(1)]),)
    ]


def assigned(x, r):
    result = x.clone()
    result[..., :1] = x[..., -1:] * 2
    result[..., -2:] = result[..., :1] + 1
    result[result > 2] = 2
    return result


def convolved(x, r):
    images = x[None] if x.ndim == 3 else x
    if images.ndim != 4:
        return x
    channels = form(images.shape[1])
    return F.conv2d(
        images,
        torch.arange(9.0 * channels).cos().view(channels, 1, 3, 3) / 4,
        padding=1,
        groups=channels,
    )


def some_dims(x, r):
    return r.sample(range(x.ndim), r.randint(1, x.ndim))


UNARY = [
    lambda x, r: x.tanh(),
    lambda x, r: x.sigmoid() * 2 - 1,
    lambda x, r: x.relu(),
    lambda x, r: F.gelu(x),
    lambda x, r: x.double().mul(0.5).float(),
    lambda x, r: x.clone(),
    lambda x, r: x.contiguous(),
    lambda x, r: x.permute(r.sample(range(x.ndim), x.ndim)),
    lambda x, r: x[None].expand(2, *x.shape) if x.ndim < 4 else x[0],
    lambda x, r: x.flip(r.randrange(x.ndim)),
    lambda x, r: x - x.mean(some_dims(x, r), keepdim=True),
    lambda x, r: x / (1 + x.abs().amax(some_dims(x, r), keepdim=True)),
    lambda x, r: x.mean(r.randrange(x.ndim), keepdim=x.ndim == 1),
    lambda x, r: x.softmax(r.randrange(x.ndim)),
    lambda x, r: x * (x.square().mean(-1, keepdim=True) + 1).rsqrt(),
    lambda x, r: F.layer_norm(x, x.shape[-1:], eps=0.5),
    lambda x, r: torch.cat([x, -x], r.randrange(x.ndim)),
    lambda x, r: F.pad(x, (1, 2), value=0.5),
    lambda x, r: x + torch.arange(x.shape[-1]) % 3,
    lambda x, r: x[torch.arange(x.shape[0]) // 2],
    lambda x, r: x.atan(),  # has no kernel
    lambda x, r: x @ torch.eye(x.shape[-1]).roll(1, 0),
    lambda x, r: x.unfold(-1, 1, 1)[..., 0],
    lambda x, r: torch.stack(x.chunk(1) * 2, r.randrange(x.ndim)).sum(0),
    convolved,
    regrouped,
    sliced,
    assigned,
]
BINARY = [
    torch.add,
    torch.mul,
    torch.maximum,
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: (a - b).tanh(),
]


def update(inputs, values, r):
    """Writes values of the right shape, as they were before any write, into the inputs or parts of
    them.
    """
    sources = [
        x.clone() for x in values if list(map(form, x.shape)) == list(map(form, inputs[0].shape))
    ]
    for x in inputs:
        part = r.choice([..., 1, (slice(None), slice(1, 3))])
        r.choice([torch.Tensor.copy_, torch.Tensor.add_])(x[part], r.choice(sources)[part])
    return [inputs[0] * 2]


def program(seed, length):
    def function(*inputs):
        r, values = random.Random(seed), list(inputs)
        for _ in range(length):
            x = values[-1] if r.random() < 0.6 else r.choice(values)
            pick, rule = r.random(), r.choice(BINARY)
            partners = [
                y
                for y in values
                if y is not x and (y.ndim, *map(form, y.shape)) == (x.ndim, *map(form, x.shape))
            ]
            value = (
                rule(x, partners[int(pick * 1000) % len(partners)])
                if partners and pick < 0.4
                else r.choice(UNARY)(x, r)
            )
            values.append(value if value.ndim and all(map(form, value.shape)) else x)
        results = [values[-1], *r.sample(values, 3)]
        return [x.clone() for x in results] + update(inputs, values, r) if seed % 2 else results

    return function


def form(size):
    return size.node.hint if isinstance(size, torch.SymInt) else size


def inputs_of(shape):
    torch.manual_seed(0)
    return torch.randn(shape), torch.randn(shape[::-1]).permute(2, 1, 0)


QUICK_SEEDS = range(4)
SEEDS = [
    pytest.param(seed, marks=[] if seed in QUICK_SEEDS else [pytest.mark.slow])
    for seed in range(int(os.environ.get("FIRST_SEED", "0")), int(os.environ.get("SEEDS", "40")))
]


@pytest.mark.parametrize("seed", SEEDS)
def test_fixed_sizes(seed):
    function, inputs = program(seed, 24), inputs_of(SIZES[seed % len(SIZES)])
    check(
        plan_for(function, *inputs, frozen=[1] * (seed % 3 == 0)),
        function,
        *inputs,
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_symbolic_sizes(seed):
    inputs = inputs_of((13, 23, 41))
    module = trace(program(seed, 16), inputs, "symbolic")
    plan = compile_strictly(module, inputs)
    guards = next(iter(module.graph.nodes)).meta["val"].fake_mode.shape_env
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    candidates = map(
        inputs_of, [(13, 23, 41), (17, 31, 49), (9, 63, 129), (13, 31, 49), (17, 23, 49)]
    )
    accepted = [
        others for others in candidates if guards.evaluate_guards_for_args(examples, others)
    ]
    assert accepted
    for others in accepted:
        check(plan, module, *others, rtol=1e-4, atol=1e-4)
