import inspect
import random

import numpy as np
import pytest
import torch
from cases.run import flatten, judge
from replay import hard_cases

import graphtap

CASES = {name: case for name, case in inspect.getmembers(hard_cases, inspect.isfunction) if name[0] != "_"}


def outcome(case, wrap):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    return list(flatten(case(wrap)))


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("name", CASES)
def test_case_matches_eager(name, backend):
    expected = outcome(CASES[name], lambda program: program)
    actual = outcome(CASES[name], graphtap.compile(backend=backend))
    assert len(actual) == len(expected) and judge(expected, actual) == ("right", "")
