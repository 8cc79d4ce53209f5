"""What recording costs: time for each op, time and memory as the graph grows, and a 7B Llama on the
meta device.

usage: python benchmarks/recording.py [ops] [scale] [llama]

Each measurement runs in a process of its own, on one thread. The exit status is 1 if a target is
missed.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import time

import torch

import graphtap

MICROSECONDS_AN_OP = 30
NODES = (10_000, 100_000, 1_000_000)
GROWTH = 1.5  # of the cost of a node, from the smallest graph to the largest
LLAMA_SECONDS, LLAMA_MEGABYTES = 3, 1000


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def additions(count):
    x = one = torch.ones(4)
    for _ in range(count):
        x = x + one


def measure_ops(name):
    """The extra time for each ATen op.

    The two are timed in turn, so that a change in load hits both.
    """
    if name == "additions":
        program, args = additions, (2000,)
    else:
        import workloads

        program, args = workloads.build(name)

    def recorded():
        with graphtap.record() as graph:
            program(*args)
        return graph

    with torch.no_grad():
        ops = sum(
            not op.inner and op.kind == "op"
            for node in recorded().nodes
            for op in (node, *node.walk())
        )
        extra = [seconds(recorded) - seconds(lambda: program(*args)) for _ in range(21)]
    return {"ops": ops, "µs an op": statistics.median(extra) / ops * 1e6}


def measure_scale(nodes):
    graphtap.capture(additions, (100,))
    before, start = peak_megabytes(), time.perf_counter()
    with graphtap.record() as graph:
        additions(int(nodes))
    elapsed, count = time.perf_counter() - start, len(graph.nodes)
    return {
        "s": elapsed,
        "µs a node": elapsed / count * 1e6,
        "bytes a node": (peak_megabytes() - before) / count * 1e6,
    }


def measure_llama(cache):
    import transformers

    with torch.device("meta"), torch.no_grad():
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(use_cache=cache == "cache-on")
        ).eval()
        start = time.perf_counter()
        graph = graphtap.capture(model, torch.zeros(1, 128, dtype=torch.long))
    return {
        "nodes": len(graph.nodes),
        "s": time.perf_counter() - start,
        "MB, whole process": peak_megabytes(),
    }


def in_a_process(what, case):
    row = json.loads(
        subprocess.check_output([sys.executable, __file__, "--measure", what, str(case)])
    )
    print(
        f"{what:6}{case:<12}",
        *(f"{number:12,.{2 * (number % 1 > 0)}f} {unit}" for unit, number in row.items()),
    )
    return row


def ops():
    rows = [in_a_process("ops", name) for name in ("additions", "lstm_loop", "llama_tiny")]
    return all(row["µs an op"] < MICROSECONDS_AN_OP for row in rows)


def scale():
    smallest, *_, largest = (in_a_process("scale", nodes) for nodes in NODES)
    return all(largest[unit] < GROWTH * smallest[unit] for unit in ("µs a node", "bytes a node"))


def llama():
    rows = [in_a_process("llama", cache) for cache in ("cache-on", "cache-off")]
    return all(
        row["s"] < LLAMA_SECONDS and row["MB, whole process"] < LLAMA_MEGABYTES for row in rows
    )


BENCHMARKS = {
    "ops": (ops, measure_ops),
    "scale": (scale, measure_scale),
    "llama": (llama, measure_llama),
}

if __name__ == "__main__":
    os.environ["GRAPHTAP_SYNC"] = "1"  # so that calls run on their plans from the start
    if sys.argv[1:2] == ["--measure"]:
        torch.set_num_threads(1)
        print(json.dumps(BENCHMARKS[sys.argv[2]][1](sys.argv[3])))
    elif not set(sys.argv[1:]) <= set(BENCHMARKS):
        sys.exit(__doc__)
    elif missed := [name for name in sys.argv[1:] or BENCHMARKS if not BENCHMARKS[name][0]()]:
        sys.exit(f"missed the target for {', '.join(missed)}")
