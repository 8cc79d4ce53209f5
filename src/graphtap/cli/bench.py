"""`graphtap bench` and `graphtap explain`: the commands that compile a model."""

import copy
import math
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

import graphtap
from graphtap.analysis import units
from graphtap.analysis.accuracy import error_of
from graphtap.cli import commands, models
from graphtap.cli.output import Output
from graphtap.graph.trees import named_leaves, take_apart

_WARM_UPS, _ROUNDS = 4, 15
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}  # of the largest element
_TOLERANCE = 1e-4


@contextmanager
def _waiting_for_plans() -> Iterator[None]:
    """These commands are about the steady state, and would end before a background compile."""
    before = os.environ.get("GRAPHTAP_SYNC", "")
    os.environ["GRAPHTAP_SYNC"] = "1"
    try:
        yield
    finally:
        os.environ["GRAPHTAP_SYNC"] = before


@_waiting_for_plans()
def bench(options: Namespace, output: Output) -> int:
    with output.progress(f"Loading {options.model}"):
        model = _load(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    fast = graphtap.compile(model.program, freeze=options.freeze)
    programs = {"eager": model.entry_of(model.program), "graphtap": model.entry_of(fast)}
    calls = {name: _bound(program, model) for name, program in programs.items()}
    with model.grad_mode(), output.progress("Compiling", total=_ROUNDS + 1) as advance:
        warm_up = {name: _time(call, _WARM_UPS) * _WARM_UPS for name, call in calls.items()}
        error, is_equal = _compare(*(_seeded(program, model) for program in programs.values()))
        repeats = max(
            1, int(options.seconds / _ROUNDS / sum(_time(call, 1) for call in calls.values()))
        )
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(_ROUNDS):  # in turns, so that a busy spell slows both
            advance("Timing")
            for name, call in calls.items():
                times[name].append(_time(call, repeats))
    results = {}
    for name, rounds in times.items():
        low, middle, high = statistics.quantiles(rounds)
        results[name] = {"seconds": middle, "spread": (high - low) / 2, "warm_up": warm_up[name]}
    speedup = results["eager"]["seconds"] / results["graphtap"]["seconds"]
    threads, report = torch.get_num_threads(), graphtap.explain(fast)
    is_replayed = report.seconds["native"] > 0 if options.generate else report.hits > 0
    profile = _profile(model, options.freeze) if options.profile else None
    verdicts = {"equal": is_equal, "error": error, "replayed": is_replayed}
    setting = {"inputs": model.input_types(), "dtypes": model.weight_dtypes(), "threads": threads}
    output.data({**results, "speedup": speedup, **verdicts, **setting, "profile": profile})
    _show_setting(model, options.generate, output)
    rows = [
        (name, *(sign + units.duration(n) for sign, n in zip(("", "± ", ""), r.values())))
        for name, r in results.items()
    ]
    output.table(("", "one call", "spread", f"first {_WARM_UPS} calls"), rows)
    output.line(
        (
            f"\ngraphtap runs at {speedup:.2f} times eager's speed, on "
            f"{units.plural(threads, 'thread')}."
        ),
        "bold",
    )
    if options.generate:
        rates = (f"{options.generate / r['seconds']:,.1f} in {name}" for name, r in results.items())
        output.line(
            f"Tokens a second for each row, the prompt's time included: {', '.join(rates)}."
        )
    if not is_replayed:
        output.line("It was not replayed whole. `graphtap explain` says why.")
    if is_equal:
        output.line(
            f"The results agree: the largest error is {error or 0:.1e} of the output's scale.",
            "green",
        )
    else:
        output.line(
            "The results DIFFER" + (f" by {error:.1e} of the output's scale." if error else "."),
            "bold red",
        )
    if profile:
        _show_profile(profile, options.top, output)
    elif options.profile:
        output.line("No native plan ran, so there are no steps to show.")
    return 0 if is_equal else 1


def _load(options: Namespace) -> models.Model:
    model = models.load(options.model, options)
    return model.generating(options.generate, options.model) if options.generate else model


def _show_setting(model: models.Model, tokens: int | None, output: Output) -> None:
    inputs = ", ".join(f"{name} {form}" for name, form in model.input_types().items())
    output.line(f"Inputs: {inputs or 'no tensors'}")
    if dtypes := model.weight_dtypes():
        output.line(f"Weights: {', '.join(dtypes)}")
    if tokens:
        output.line(f"One call: generate(), for {units.plural(tokens, 'new token')}, greedily")
    output.line()


def _profile(model: models.Model, freeze: bool) -> dict[str, object] | None:
    from graphtap.backends.cpu.profile import profile

    with model.grad_mode():
        fast = graphtap.compile(model.program, freeze=freeze)
        found = profile(_bound(model.entry_of(fast), model), _ROUNDS)
    if found is None:
        return None
    steps = [
        step._asdict()
        | {"count": len(times), "seconds": sum(times), "limit": len(times) * found.limit(step)}
        for step, times in sorted(found.seconds.items(), key=lambda pair: -sum(pair[1]))
    ]
    return {"peak": found.peak, "bandwidth": found.bandwidth, "steps": steps}


def _show_profile(profile: dict[str, Any], top: int, output: Output) -> None:
    def row(name: str, shape: str, steps: list[dict[str, Any]]) -> list[str]:
        count, seconds, limit = (
            sum(step[key] for step in steps) for key in ("count", "seconds", "limit")
        )
        flops, size = (
            sum(step[key] * step["count"] for step in steps) for key in ("flops", "bytes")
        )
        costs = units.flops(flops), units.size(size), units.duration(seconds), units.duration(limit)
        return [name, shape, f"{count:,}", *costs, f"{limit / seconds if seconds else 0:.0%}"]

    steps = profile["steps"]
    rows = [row(step["name"], "x".join(map(str, step["shape"])), [step]) for step in steps[:top]]
    rows += ([row("the rest", "", steps[top:])] if len(steps) > top else []) + [
        row("all", "", steps)
    ]
    output.line()
    output.table(
        ("step", "result", "count", "work", "data", "time", "limit", "reached"), rows, words=2
    )
    peak, bandwidth = units.flops(profile["peak"]), units.size(profile["bandwidth"])
    output.line(
        f"\nA step's limit is its work at {peak}/s, or its data at "
        f"{bandwidth}/s, both measured just now."
    )


@_waiting_for_plans()
def explain(options: Namespace, output: Output) -> int:
    commands.check_output(options.output, (".html",))
    with output.progress(f"Loading {options.model}") as advance:
        model = _load(options)
        advance("Compiling")
        fast = graphtap.compile(model.program, freeze=options.freeze)
        with model.grad_mode():
            _time(_bound(model.entry_of(fast), model), options.calls)
    report = graphtap.explain(fast)
    output.data(
        {
            "hits": report.hits,
            "misses": report.misses,
            "traces": report.traces,
            "seconds": report.seconds,
            "report": str(report),
        }
    )
    output.line(str(report))
    if options.output:
        report.save(options.output)
        output.note(f"Wrote {options.output}")
    return 0


def _bound(program: Callable[..., object], model: models.Model) -> Callable[[], object]:
    return lambda: program(*model.args, **model.kwargs)


def _time(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _seeded(program: Callable[..., object], model: models.Model) -> dict[str, Any]:
    """The numbers in its result, on copies of the inputs, which it may write."""
    args, kwargs = copy.deepcopy((model.args, model.kwargs))
    torch.manual_seed(0)
    result = take_apart(program(*args, **kwargs))
    found = (entry for kind in (torch.Tensor, int, float) for entry in named_leaves(result, kind))
    return {path: torch.as_tensor(leaf).detach().clone() for path, leaf in found}


def _compare(
    expected: dict[str, torch.Tensor], actual: dict[str, torch.Tensor]
) -> tuple[float | None, bool]:
    """The largest error, and whether every error is within tolerance.

    An error is relative to its tensor's largest element.
    """
    if [(path, t.shape, t.dtype) for path, t in expected.items()] != [
        (p, t.shape, t.dtype) for p, t in actual.items()
    ]:
        return None, False
    errors = {path: error_of(actual[path], wanted) for path, wanted in expected.items()}
    is_equal = all(
        error <= _TOLERANCES.get(expected[path].dtype, _TOLERANCE) for path, error in errors.items()
    )
    worst = max(errors.values(), default=0.0)
    return worst if math.isfinite(worst) else None, is_equal
