"""What replay costs besides time on the ten workloads: memory, open sizes, programs that never hit,
and drift.

usage: python traces.py [dynamic] [misses] [lengths] [memory] [digits]

Memory is the peak resident size of a process of its own, on Linux, and in brackets what one round
adds to it after the warm-up. malloc returns what is freed, and the plans' arena is emptied first,
so that all it uses counts.
"""

import gc
import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import loops
import torch
import workloads
from speed import median_time
from torch import nn

import graphtap
from graphtap.backends.cpu.memory import release_free_heap

NAMES = [workload.__name__ for workload in workloads.SMALL + workloads.LARGE]
FRUGAL = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "0", "MALLOC_TOP_PAD_": "0"}


def ratio(first, second):
    """The second's time over the first's. Only neighbouring turns are compared, since the machine's
    speed drifts.
    """
    ratios, end = [], time.monotonic() + 4
    while time.monotonic() < end or len(ratios) < 5:
        ratios.append(median_time(second, 0.01) / median_time(first, 0.01))
    return statistics.median(ratios)


@torch.no_grad()
def dynamic():
    for name in NAMES:
        model, args = workloads.build(name)
        pair = [graphtap.compile(model, freeze=True, dynamic=is_open) for is_open in (False, True)]
        runs = [lambda fast=fast, args=args: fast(*args) for fast in pair]
        for run in runs * 3:
            run()
        print(f"{name:16} open sizes over fixed: {ratio(*runs):.2f}", flush=True)


@torch.no_grad()
def misses():
    for name in ("policy_mlp", "llama_tiny"):
        model, args = workloads.build(name)
        for cause, after in never_hitting().items():
            # No frame inside can be replayed either, since each module has the same fault.
            hooks = [module.register_forward_hook(after) for module in model.modules()]
            fast = graphtap.compile(model)
            for _ in range(300):
                fast(*args)
            figure = ratio(lambda: model(*args), lambda: fast(*args))  # noqa: B023
            print(
                (
                    f"{name:16}{cause:16} over eager: {figure:.2f}, with "
                    f"{graphtap.explain(fast).hits} hits"
                ),
                flush=True,
            )
            for hook in hooks:
                hook.remove()


def never_hitting():
    state = {"name": ""}

    def renames(*_):
        state["name"] = state["name"].upper()[-8:] + str(next(counter))

    counter = itertools.count()
    return {"reads a clock": lambda *_: time.time() and None, "new text": renames}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@torch.no_grad()
def lengths():
    model = workloads.build("llama_tiny")[0]
    fast, sizes = graphtap.compile(model), []
    for length in torch.randperm(1000).add(1).tolist():
        fast(torch.randint(1000, (1, length)))
        sizes.append(megabytes("VmRSS"))
    report = graphtap.explain(fast)
    print(
        f"1,000 lengths: {report.traces} traces, {report.hits} hits; MB after 100, 500, 1,000:",
        end=" ",
    )
    print(*(round(sizes[n - 1]) for n in (100, 500, 1000)))


def peak(name, tool):
    """Prints the resident size before, and its peak during, one capture or one round of
    training.
    """
    if name in NAMES:
        model, args = workloads.build(name)
        run = torch.no_grad()(
            lambda _: model(*args) if tool == "eager" else graphtap.capture(model, args)
        )
    else:
        run = getattr(loops, name)()(tool)
        for n in range(2):
            run(n)
        if tool != "eager":  # dropping any plan frees the arena
            [*map(graphtap.compile(lambda x: x + 1), [torch.ones(2)] * 2)]
    gc.collect()
    release_free_heap()
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    run(2)
    print(before, megabytes("VmHWM"))


def memory():
    for name in [
        "minilm_batch",
        "resnet18",
        "mobilenet_v2",
        *(job.__name__ for job in loops.JOBS["train"]),
    ]:
        found = []
        for tool in ("eager", "graphtap"):
            command = [sys.executable, __file__, "--peak", name, tool]
            said = subprocess.check_output(
                command, stderr=subprocess.DEVNULL, env=os.environ | FRUGAL
            )
            before, most = map(float, said.split()[-2:])
            found.append(f"{tool} {most:.0f} MB (+{most - before:.1f})")
        print(f"{name:16}", *found, sep="  ", flush=True)


def digits():
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, curves = images.float() / 16, []
    for wrap in (lambda step: step, graphtap.compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 10))
        run = wrap(training_step(model))
        batches = (torch.randint(1500, (64,)) for _ in range(1000))
        curves.append(torch.stack([run(images[rows], labels[rows]) for rows in batches]))
        print(
            "accuracy "
            f"{(model.eval()(images[1500:]).argmax(1) == labels[1500:]).float().mean():.4f}"
        )
    print(
        f"{graphtap.explain(run).traces} traces; largest difference in loss "
        f"{(curves[0] - curves[1]).abs().max():.1e}"
    )


def training_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=1000)

    def step(x, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.detach()

    return step


BENCHMARKS = {
    function.__name__: function for function in (dynamic, misses, lengths, memory, digits)
}

if __name__ == "__main__":
    os.environ["GRAPHTAP_SYNC"] = "1"  # so that calls run on their plans from the start
    if sys.argv[1:2] == ["--peak"]:
        peak(*sys.argv[2:])
    elif not set(sys.argv[1:]) <= set(BENCHMARKS):
        sys.exit(__doc__)
    else:
        for chosen in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[chosen]()
