"""Whether the speed holds away from where it was tuned: on other models, threads, instruction sets
and dtypes.

usage: python general.py pretrained|one_thread|avx2|bfloat16|autocast [--tools A,B] [--only
    WORKLOAD,...]

pretrained: the models of pretrained.py. The other modes take the ten workloads.
one_thread: every tool has one thread.
avx2:       graphtap, ATen, oneDNN, MKL and Inductor are all held to AVX2.
bfloat16:   the weights and inputs are cast.
autocast:   the calls are made under torch.autocast, to bfloat16.

Figures are median milliseconds a call, the tools taking turns, and the output has the form of
speed.py's. Warm-up is not measured, so the compilers keep their usual caches. graphtap fails a row
unless it replays every timed call whole.
"""

import argparse
import copy
import logging
import os
import statistics
import sys
import time
import warnings

import pretrained
import speed
import torch
import workloads

import graphtap

PEERS = {
    "pretrained": "eager,jit,inductor,onnxruntime",
    "one_thread": "eager,inductor",
    "avx2": "eager,inductor",
    "bfloat16": "eager,inductor,openvino",
    "autocast": "eager",
}
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
WORKLOADS = [workload.__name__ for workload in workloads.SMALL + workloads.LARGE]
TURNS, TURN_SECONDS = 3, 0.1
PAUSES = {"onnxruntime": 0.25}  # until its threads stop spinning; OpenMP's stop far sooner


def in_turns(calls):
    """The median seconds of each call."""
    medians = {name: [] for name in calls}
    for _ in range(TURNS):
        for name, call in calls.items():
            medians[name].append(speed.median_time(call, TURN_SECONDS))
            time.sleep(PAUSES.get(name, 0.02))
    return {name: statistics.median(found) for name, found in medians.items()}


def allowed_error(model, exact, args):
    """Eager's result, and how far another may be from it.

    In bfloat16 that is a multiple of eager's own error.
    """
    expected = model(*args)
    scale = expected.abs().max().item()
    if exact is None:
        return expected, {"rtol": 1e-3, "atol": 1e-4 * scale}
    with torch.autocast("cpu", enabled=False):
        error = (
            (exact(*(x.float() if x.is_floating_point() else x for x in args)) - expected)
            .abs()
            .max()
            .item()
        )
    return expected, {"rtol": 0, "atol": max(2 * error, 1e-2 * scale)}


def measure(mode, name, tools):
    model, args = (pretrained if name in pretrained.MODELS else workloads).build(name)
    exact = copy.deepcopy(model) if mode in ("bfloat16", "autocast") else None
    if mode == "bfloat16":
        model, args = (
            model.bfloat16(),
            tuple(x.bfloat16() if x.is_floating_point() else x for x in args),
        )
    fresh = [torch.randn_like(x) if x.is_floating_point() else x.flip(-1) for x in args]
    expected, tolerances = allowed_error(model, exact, fresh)
    ready = {}
    torch.compiler.reset()
    for tool in tools:
        try:
            program = speed.prepare(tool, copy.deepcopy(model), args)
            for _ in range(3):
                program(*args)
            torch.testing.assert_close(program(*fresh), expected, **tolerances)
            ready[tool] = program
        except Exception as error:
            print(f"{name}: {tool} failed: {error!r:.300}", file=sys.stderr)
    ours = {tool: program for tool, program in ready.items() if tool in speed.OURS}
    # A peer may have patched torch, and so have made a trace stale.
    for program in [*ours.values()] * 2:
        program(*args)
    misses = {tool: graphtap.explain(program).misses for tool, program in ours.items()}
    seconds = in_turns(
        {tool: lambda program=program: program(*args) for tool, program in ready.items()}
    )
    for tool in (
        tool for tool, program in ours.items() if graphtap.explain(program).misses > misses[tool]
    ):
        print(f"{name}: {tool} failed: {graphtap.explain(ready[tool])}", file=sys.stderr)
        del seconds[tool]
    print(
        f"{name:16}{'ms':14}" + "  ".join(f"{tool} {s * 1e3:.4g}" for tool, s in seconds.items()),
        flush=True,
    )
    return {"ms": {tool: s * 1e3 for tool, s in seconds.items()}}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=PEERS)
    parser.add_argument("--tools")
    parser.add_argument("--only")
    options = parser.parse_args()
    mode, tools = options.mode, options.tools or f"graphtap,unfrozen,{PEERS[options.mode]}"
    if mode == "avx2" and not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2)
    if mode == "one_thread":
        torch.set_num_threads(1)
    names = (
        options.only.split(",")
        if options.only
        else pretrained.MODELS
        if mode == "pretrained"
        else WORKLOADS
    )
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", graphtap.GraphtapWarning)
    print(f"{mode}: threads {torch.get_num_threads()}, {torch.backends.cpu.get_cpu_capability()}")
    # With its cache on, autocast would cast eager's weights once for the whole run, not once for
    # each call.
    with torch.no_grad(), torch.autocast("cpu", enabled=mode == "autocast", cache_enabled=False):
        speed.report({name: measure(mode, name, tools.split(",")) for name in names}, tools)


if __name__ == "__main__":
    os.environ["GRAPHTAP_SYNC"] = "1"  # so that calls run on their plans from the start
    main()
