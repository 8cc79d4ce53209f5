"""How many architectures a tool captures whole, and whether any then differs from eager on fresh
inputs.

usage: python zoo.py transformers|nn [--tool TOOL] [--only NAME,...] [--every N] [--resize] [--jobs
    N]

A member counts if its tiny instance runs in eager. For graphtap, whole means that a call was
replayed; for its peers, that `fullgraph=True` or `torch.export` accepted it. With --resize,
graphtap is given dynamic=True, and then a second batch size and length, which should need no new
trace.
The last line printed is a JSON summary.
"""

import argparse
import collections
import json
import multiprocessing
import os
import signal
import sys
import warnings

import architectures
import torch
import torch._dynamo  # slow to import, so it is done before forking
import transformers as hf

import graphtap
from graphtap.graph.trees import named_leaves, take_apart

TINY = torch.finfo(torch.float32).tiny  # below this, numbers have no precision to compare
SECONDS = 120  # for one member


def prepare(tool, model, example, resize):
    if tool == "dynamo":
        return torch.compile(model, backend="eager", fullgraph=True)
    if tool == "export":
        return torch.export.export(model, *example).module()
    return graphtap.compile(model, backend=tool, dynamic=resize or None)


def difference(run, model, call):
    results = []
    for program in (model, run):
        torch.manual_seed(1)
        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, call)
        results.append(dict(named_leaves(take_apart(program(*args, **kwargs)), torch.Tensor)))
    expected, actual = results
    if expected.keys() != actual.keys():
        return f"results {list(actual)}, not {list(expected)}"
    for path, tensor in expected.items():
        scale = (
            float(tensor.nan_to_num(0, 0, 0).abs().max())
            if tensor.is_floating_point() and tensor.numel()
            else 0
        )
        try:
            torch.testing.assert_close(
                actual[path],
                tensor,
                rtol=1e-3 * bool(scale),
                atol=1e-4 * scale + TINY * bool(scale),
                equal_nan=True,
            )
        except AssertionError as error:
            return f"{path}: {' '.join(str(error).split()):.160}"
    return None


def judge(build, tool, resize):
    try:
        model, inputs = build()
        if tool == "export" and hasattr(model, "config"):
            model.config.use_cache = False  # it cannot return a cache
        if difference(model, model, inputs(2, 8)):
            return "skipped", "eager differs from itself"
    except Exception as error:
        return "skipped", repr(error)
    run = prepare(tool, model, inputs(2, 8), resize)
    is_ours = tool not in ("dynamo", "export")
    for _ in range(4 if is_ours else 1):
        if found := difference(run, model, inputs(2, 8)):
            return "wrong", found
        if is_ours and graphtap.explain(run).hits:
            break
    if not is_ours:
        return "whole", ""
    before = graphtap.explain(run)
    if not before.hits:
        return "python", " ".join(str(before).split())
    if resize:
        if found := difference(run, model, inputs(3, 11)):
            return "wrong", f"at the second size, {found}"
        if graphtap.explain(run).hits == before.hits:
            return "retraced", " ".join(str(graphtap.explain(run)).split())
    return "whole", ""


def worker(name, options, results):
    signal.alarm(SECONDS)
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", graphtap.GraphtapWarning)
        try:
            verdict, detail = judge(MEMBERS[name], options.tool, options.resize)
        except Exception as error:
            verdict, detail = "refused", repr(error)
    results.send((verdict, detail or " ".join(str(warning.message) for warning in caught[:1])))


def start(name, options):
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=worker, args=(name, options, writer)
    )
    process.start()
    writer.close()
    return name, process, reader


def finish(name, process, reader):
    try:
        verdict, detail = reader.recv()
    except EOFError:
        verdict, detail = "crashed", f"killed by a signal, or after {SECONDS} s"
    process.join()
    if detail and verdict != "skipped":
        print(f"{verdict:9}{name}: {detail:.420}", flush=True)
    return verdict


if __name__ == "__main__":
    os.environ["GRAPHTAP_SYNC"] = "1"  # so that calls run on their plans from the start
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("collection", choices=["transformers", "nn"])
    parser.add_argument(
        "--tool", default="native", choices=["native", "reference", "dynamo", "export"]
    )
    parser.add_argument("--only")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth member")
    parser.add_argument("--resize", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    hf.BertModel, hf.LlamaModel  # noqa: B018 (imports what most models share, before forking)
    with torch.no_grad():  # and what the tool imports when it is first used
        layer, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
        warmed = prepare(options.tool, layer, ((x,), {}), options.resize)
        warmed(x), warmed(x)
    MEMBERS = architectures.collection(options.collection)
    counts, running = collections.Counter(), collections.deque()
    for name in options.only.split(",") if options.only else list(MEMBERS)[:: options.every]:
        running.append(start(name, options))
        if len(running) >= options.jobs:
            counts[finish(*running.popleft())] += 1
    counts.update(finish(*job) for job in running)
    print(json.dumps({"members": counts.total() - counts["skipped"], **counts}))
    sys.exit(bool(counts["wrong"]) and options.tool in ("native", "reference"))
