"""The policy for recording, on its own."""

import torch

import graphtap
from graphtap.replay.budget import RecordingBudget


def record_while_allowed(budget, hits):
    count = 0
    while budget.allows_recording(hits, has_traces=True):
        budget.spend()
        count += 1
    return count


def test_twelve_recordings_without_a_hit_and_one_more_for_every_two_hits():
    budget = RecordingBudget()
    assert record_while_allowed(budget, hits=0) == 12 and budget.is_spent(hits=1)
    assert record_while_allowed(budget, hits=6) == 3
    assert record_while_allowed(budget, hits=1000) == 12


def test_attempts_after_a_refusal_come_ever_more_rarely():
    budget, attempts = RecordingBudget(), []
    for call in range(400):
        if budget.allows_recording(0, has_traces=False):
            budget.spend()
            budget.back_off()
            attempts.append(call)
    assert attempts == [0, 1, 2, 4, 22, 296]


def test_guards_are_skipped_for_longer_until_there_is_a_hit():
    budget, skipped = RecordingBudget(), []
    record_while_allowed(budget, hits=0)
    for _ in range(9):
        skipped.append(budget.calls_to_skip)
        budget.allows_recording(0, has_traces=True)
    assert skipped == [8, 16, 32, 64, 128, 256, 512, 1024, 1024]
    budget.calls_to_skip = 0
    assert not budget.allows_recording(1, has_traces=True) and budget.calls_to_skip == 0


def test_a_program_past_the_limit_is_recorded_once_and_only_that_far(monkeypatch):
    monkeypatch.setattr("graphtap.monitor.state.length.MAX_CALLS", 50)
    modes = []

    def body(x):
        return x.sin().cos() + 1

    class Loop(torch.nn.Module):
        def forward(self, x):
            for _ in range(30):
                x = body(x)
            modes.append(
                torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
            )
            return x

    def program(x):
        return loop(x) * 2

    loop, x = Loop(), torch.ones(2)
    fast = graphtap.compile(program, backend="reference")
    assert all(torch.equal(fast(x), program(x)) for _ in range(20))
    inner = list(fast._graphtap.inner.frames.values())
    assert fast._graphtap.replayer.statistics.recordings == 1 and not any(modes)
    assert [frame.owner for frame in inner] == [body.__code__]
    assert "more than 50 calls" in str(graphtap.explain(fast)) and inner[0].replayer.statistics.hits
