"""What the native backend reaches of the machine's peak, and what it costs in warm-up, memory and
growth.

usage: python costs.py peak|warmup|memory|scaling [--only WORKLOAD,...]

peak:    each large transformer's FLOP/s with freeze=True, over those of a loop of multiply-adds, in
    turns.
warmup:  seconds from importing graphtap until the first replay has returned, with freeze=True: with
         a cache that is wholly empty, and then with what that left in it.
memory:  the peak resident size over five calls, recording and compiling included, on Linux.
scaling: a replay's time per op, and the time to record and compile, at ten times the depth and ten
    times the batch.

Each figure of warmup and memory is from a new process. That of warmup is forked when torch and
transformers alone had been imported. That of memory is not, since a child maps the libraries' pages
anew, and would count them as ours.
"""

import argparse
import compileall
import gc
import importlib.util
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf
import workloads
from speed import timed

NAMES = [workload.__name__ for workload in workloads.SMALL + workloads.LARGE]


def in_new_process(function, *args, method="fork"):
    import transformers.modeling_utils  # noqa: F401  (every process needs it, and it takes seconds)

    assert "graphtap" not in sys.modules
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(function, args)


def replaying(model, args, freeze=True):
    """The compiled model, after its first replay."""
    import graphtap

    fast = graphtap.compile(model, freeze=freeze)
    for _ in range(2):
        fast(*args)
    assert graphtap.explain(fast).hits == 1, graphtap.explain(fast)
    return fast


def graph_costs(model, args):
    """The number of calls that the model makes, and their FLOPs."""
    import graphtap
    from graphtap.analysis.costs import flops

    calls = [node for node in graphtap.capture(model, args).nodes if node.kind == "op"]
    return len(calls), sum(map(flops, calls))


def peak(name):
    from general import in_turns

    from graphtap.backends.cpu import profile

    model, args = workloads.build(name)
    fast, flops = replaying(model, args), graph_costs(model, args)[1]
    turns = [
        (flops / in_turns({name: lambda: fast(*args)})[name], profile.peak()) for _ in range(5)
    ]
    reached, limit = (statistics.median(rates) / 1e9 for rates in zip(*turns))
    return (
        f"{flops / reached / 1e6:.2f} ms  {reached:.0f} of "
        f"{limit:.0f} GFLOP/s  {reached / limit:.0%}"
    )


def first_replay(name, cache):
    os.environ["GRAPHTAP_CACHE_DIR"] = cache
    model, args = workloads.build(name)
    return timed(replaying, model, args)[0]


def warmup(name):
    with tempfile.TemporaryDirectory() as cache:
        empty, warm = (in_new_process(first_replay, name, cache) for _ in range(2))
    return f"empty cache {empty:.2f} s  warm cache {warm:.2f} s"


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@torch.no_grad()
def peak_size(name, tool):
    """Megabytes at the peak, and of the weights."""
    model, args = workloads.build(name)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    program = model if tool == "eager" else replaying(model, args, freeze=tool == "graphtap")
    for _ in range(5 if tool == "eager" else 3):
        program(*args)
    return megabytes("VmHWM"), sum(x.nbytes for x in model.state_dict().values()) / 2**20


def memory(name):
    (eager, weights), (frozen, _), (live, _) = (
        in_new_process(peak_size, name, t, method="spawn")
        for t in ("eager", "graphtap", "unfrozen")
    )
    return (
        f"MB: eager {eager:.0f}  weights {weights:.1f}  graphtap "
        f"{frozen - eager:+.1f}  unfrozen {live - eager:+.1f}"
    )


def llama(depth, batch):
    config = hf.LlamaConfig(
        vocab_size=1000, hidden_size=128, intermediate_size=344, num_hidden_layers=4 * depth,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    return workloads.First(hf.LlamaForCausalLM(config)).eval(), (
        torch.randint(1000, (2 * batch, 16)),
    )


def resnet(depth, batch):
    config = hf.ResNetConfig(
        embedding_size=32, depths=[2 * depth] * 2, hidden_sizes=[32, 64], layer_type="basic"
    )
    return workloads.First(hf.ResNetForImageClassification(config)).eval(), (
        torch.randn(2 * batch, 3, 64, 64),
    )


def scaling(name):
    """Kernels are in the cache by then: their number does not grow with either."""
    from general import in_turns

    lines = []
    for depth, batch in ((1, 1), (10, 1), (1, 10)):
        model, args = globals()[name](depth, batch)
        replaying(model, args)
        compiling, fast = min(
            (timed(replaying, model, args) for _ in range(2)), key=lambda pair: pair[0]
        )
        ops, seconds = graph_costs(model, args)[0], in_turns({name: lambda: fast(*args)})[name]  # noqa: B023
        lines.append(
            f"depth x{depth:<3}batch x{batch:<3}{ops:5} ops  replay "
            f"{seconds / ops / batch * 1e6:.2f} µs"
            f" for each op and batch  compile {compiling:.2f} s, "
            f"{compiling / ops * 1e3:.2f} ms for each op"
        )
    return f"\n{'':16}".join(lines)


MODES = {
    "peak": (peak, ["minilm_batch", "distilgpt2", "vit_tiny"]),
    "warmup": (warmup, NAMES),
    "memory": (memory, NAMES),
    "scaling": (scaling, ["llama", "resnet"]),
}

if __name__ == "__main__":
    os.environ["GRAPHTAP_SYNC"] = "1"  # so that calls run on their plans from the start
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--only")
    options = parser.parse_args()
    measure, names = MODES[options.mode]
    torch.set_grad_enabled(False)
    # Installing compiles the bytecode too.
    compileall.compile_dir(Path(importlib.util.find_spec("graphtap").origin).parent, quiet=1)
    for name in options.only.split(",") if options.only else names:
        print(f"{name:16}{measure(name)}", flush=True)
