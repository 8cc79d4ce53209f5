"""Times single ops beside eager, to find those whose kernel is slower than ATen's.

usage: python op_times.py [PATTERN]

An op that is alone in a graph has nothing to fuse with, so this is the worst case. Elementwise ops
and reductions come from torch's OpInfo database, in several dtypes and layouts. The others are
listed here. Ops that the plan leaves to ATen are not timed. It prints each case that takes more
than 1.15 times as long as eager in the best of several turns, and fails if one takes twice as
long. What a replay costs before its first kernel is measured on one element, and allowed for.
"""

import json
import math
import os
import re
import statistics
import sys
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from speed import median_time
from torch.testing._internal import common_methods_invocations as invocations

import graphtap
from graphtap.backends.cpu import planner

LIMIT, FAILING, TURN_SECONDS = 1.15, 2, 0.004
FEWEST_TURNS, MOST_TURNS = 3, 40  # the more are for a case that seems slower, as noise can make it
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool)


def made(shape, dtype=torch.float32):
    if dtype.is_floating_point:
        return torch.rand(shape).add(0.1).to(dtype)
    return (
        torch.randint(2 if dtype is torch.bool else 100, shape).add(dtype != torch.bool).to(dtype)
    )


def from_the_database():
    for info in invocations.op_db:
        for dtype in (each for each in DTYPES if each in info.supported_dtypes("cpu")):
            name, x = f"{info.full_name} {str(dtype)[6:]}", partial(made, (512, 1024), dtype)
            # An activation may skip its work if all its inputs are positive, as they never are.
            if name.startswith("nn.functional") and dtype.is_floating_point:
                x = partial(torch.randn, 512, 1024, dtype=dtype)
            if isinstance(info, invocations.UnaryUfuncInfo):
                yield name, info.op, [x]
            elif isinstance(info, invocations.BinaryUfuncInfo):
                yield name, info.op, [x, x]
            elif isinstance(info, invocations.ReductionOpInfo):
                for dim in (0, 1):
                    yield f"{name} dim={dim}", partial(info.op, dim=dim), [x]


def layouts():
    pairs = {"row": (1024,), "column": (512, 1), "scalar": ()}
    for name, shape in pairs.items():
        yield f"add of a {name}", torch.add, [(512, 1024), shape]
    yield "add of a transpose", lambda x, y: x + y.T, [(512, 1024), (1024, 512)]
    yield "add of short rows", torch.add, [(1 << 17, 3), (3,)]
    yield "contiguous of a transpose", lambda x: x.T.contiguous(), [(512, 1024)]
    yield "contiguous of every other", lambda x: x[:, ::2].contiguous(), [(512, 2048)]
    for shape in ((1 << 17, 3), (3, 1 << 17), (512, 1024)):
        for dim in (0, 1):
            for op in (torch.sum, torch.amax, torch.softmax, torch.cumsum, torch.argmax, torch.var):
                yield f"{op.__name__} of {shape} dim={dim}", partial(op, dim=dim), [shape]
            yield f"cat of {shape} dim={dim}", lambda *xs, d=dim: torch.cat(xs, d), [shape] * 2
            yield f"flip of {shape} dim={dim}", partial(torch.flip, dims=[dim]), [shape]
            yield f"roll of {shape} dim={dim}", partial(torch.roll, shifts=1, dims=dim), [shape]
            picks = partial(torch.randint, shape[dim], (shape[dim],))
            select = partial(lambda dim, x, index: x.index_select(dim, index), dim)
            yield f"index_select of {shape} dim={dim}", select, [shape, picks]
            gather = partial(lambda dim, x, index: x.gather(dim, index), dim)
            yield (
                f"gather of {shape} dim={dim}",
                gather,
                [shape, partial(torch.randint, shape[dim], shape)],
            )
        yield f"layer_norm of {shape}", partial(F.layer_norm, normalized_shape=shape[1:]), [shape]


def products():
    sizes = [(4096, 1, 4), (4096, 1, 512), (4096, 4, 4), (1, 4096, 1), (4096, 512, 1), (4, 4096, 4)]
    for m, k, n in [*sizes, (1, 1024, 1024), (8, 1024, 1024), (256, 256, 256)]:
        yield f"mm {m}x{k}x{n}", torch.mm, [(m, k), (k, n)]
        yield f"linear {m}x{k}x{n}", F.linear, [(m, k), (n, k)]
    for size in (4, 8, 32):
        yield f"bmm of size {size}", torch.bmm, [(256, size, size)] * 2


def windows():
    image = (4, 64, 28, 28)
    for groups in (1, 2, 4, 8, 16, 32, 64):
        for taps, stride in ((1, 1), (3, 1), (3, 2)):
            convolve = partial(F.conv2d, stride=stride, padding=taps // 2, groups=groups)
            name = f"conv2d {taps}x{taps} stride={stride} groups={groups}"
            yield name, convolve, [image, (64, 64 // groups, taps, taps)]
    yield "conv1d", F.conv1d, [(4, 64, 1024), (64, 64, 5)]
    yield "conv_transpose2d", partial(F.conv_transpose2d, stride=2), [image, (64, 64, 4, 4)]
    yield "max_pool2d", partial(F.max_pool2d, kernel_size=3, stride=2), [image]
    yield "avg_pool2d", partial(F.avg_pool2d, kernel_size=2), [image]
    yield "interpolate", partial(F.interpolate, scale_factor=2), [image]
    yield "group_norm", partial(F.group_norm, num_groups=8), [image]
    yield "pad", partial(F.pad, pad=[1] * 4), [image]
    for queries in (1, 256):
        shapes = [(1, 8, queries, 64), *[(1, 8, 256, 64)] * 2]
        yield f"attention of {queries}", F.scaled_dot_product_attention, shapes


def compiled(op, inputs):
    """None if eager rejects the inputs, or if the plan has no kernel."""
    fast, plans = graphtap.compile(lambda *xs: op(*xs)), []
    planner.watcher.set(lambda plan, steps: plans.append(plan) or plan)
    try:
        for _ in range(4):
            fast(*inputs)
    except (RuntimeError, TypeError, AssertionError):
        return None
    return fast if graphtap.explain(fast).hits and any(plan.source for plan in plans) else None


def best_times(fast, op, inputs, overhead=0.0):
    ours = eager = math.inf
    for turn in range(1, MOST_TURNS + 1):
        ours = min(ours, median_time(partial(fast, *inputs), TURN_SECONDS))
        eager = min(eager, median_time(partial(op, *inputs), TURN_SECONDS))
        if turn >= FEWEST_TURNS and ours - overhead <= LIMIT * eager:
            break
    return ours, eager


def main(pattern=""):
    os.environ["GRAPHTAP_SYNC"] = "1"
    warnings.simplefilter("ignore")
    one = [made((1,))]
    overhead, _ = best_times(compiled(torch.neg, one), torch.neg, one)
    ratios, slower, has_failed = [], 0, False
    for name, op, makers in (*layouts(), *products(), *windows(), *from_the_database()):
        if not re.search(pattern, name):
            continue
        inputs = [maker() if callable(maker) else made(maker) for maker in makers]
        if fast := compiled(op, inputs):
            ours, eager = best_times(fast, op, inputs, overhead)
            ratios.append(eager / ours)
            if ours - overhead > LIMIT * eager:
                slower += 1
                has_failed |= ours - overhead > FAILING * eager
                print(
                    f"{name:48}{ours / eager:5.2f} times eager's {eager * 1e6:.0f} µs", flush=True
                )
    speed = round(statistics.geometric_mean(ratios), 2)
    print(json.dumps({"cases": len(ratios), "slower": slower, "speed": speed}))
    sys.exit(has_failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
