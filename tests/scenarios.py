"""A scenario takes a function that wraps programs, and returns all that it observed."""

import random

import numpy as np
import torch
from cases.run import flatten, judge

import graphtap

X = torch.arange(12.0).view(3, 4) / 8


def calls(program, count=4, x=X):
    return [outcome(program, x) for _ in range(count)]


def outcome(program, *args):
    try:
        return program(*args)
    except Exception as error:
        return type(error).__name__


def as_in_eager(scenario, *, hits=0, says="", **options):
    """Compiled, the scenario observes the same.

    `hits` of its calls at least are replayed, and `explain` says so.
    """
    assert hits or says
    compiled = []

    def wrap(program):
        compiled.append(graphtap.compile(program, **options))
        return compiled[-1]

    expected, actual = _observed(scenario, lambda program: program), _observed(scenario, wrap)
    report = graphtap.explain(compiled[0])
    assert judge(expected, actual) == ("right", "") and len(actual) == len(expected), judge(
        expected, actual
    )
    assert report.hits >= hits and says in str(report), report


def _observed(scenario, wrap):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    return list(flatten(scenario(wrap)))
