import inspect
import random

import numpy as np
import pytest
import torch
from cases.run import flatten, judge
from monitor import hard_cases

import graphtap

CASES = {
    name: case
    for name, case in inspect.getmembers(hard_cases, inspect.isfunction)
    if name[0] != "_"
}
# With what `explain` says of each. Every other case has to be replayed.
NOT_REPLAYED = {
    "alpha_is_one_when_recorded": "k: 0.5 -> 1.0",
    "count_from_counter": "n: 0 -> 1",
    "custom_op_reads_state": "torch called back into",
    "failure_after_metadata_write": "which cannot be undone",
    "format_reads_attribute": "from inside a format string",
    "history_onto_argument_in_step": "requires_grad of total",
    "itemgetter_of_counter": "n: 0 -> 1",
    "module_passed_to_torch": "is passed to torch",
    "namespace_printed": "the result of item() is no longer",
    "numpy_view_of_state": "or a numpy array's",
    "probe_loss_returned": "still needs autograd",
    "sum_of_mapped_items": "the result of item() is no longer",
    # They call its copies.
    **dict.fromkeys(["twin_class_called", "twin_replicated", "twin_sliced"], "0 of 0 calls"),
}


def outcome(case, wrap):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    return list(flatten(case(wrap)))


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("name", CASES)
def test_case_matches_eager(name, backend):
    expected = outcome(CASES[name], lambda program: program)
    compiled = []

    def wrap(program):
        compiled.append(graphtap.compile(program, backend=backend))
        return compiled[-1]

    actual = outcome(CASES[name], wrap)
    assert len(actual) == len(expected) and judge(expected, actual) == ("right", "")
    for report in map(graphtap.explain, compiled):
        assert (NOT_REPLAYED[name] in str(report)) if name in NOT_REPLAYED else report.hits, report
