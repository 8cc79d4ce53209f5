"""A replayed training step holds no more than eager does, and still fails as eager does."""

import pytest
import torch
from scenarios import as_in_eager, outcome
from torch import nn

import graphtap
from graphtap.replay import final_stage
from graphtap.replay.journal import Journal
from graphtap.replay.stages import BackendStage
from graphtap.runtime import spares
from graphtap.runtime.memory import LARGE_TENSOR

ROWS, WIDTH = LARGE_TENSOR // 4 // 64, 64
GOOD, BAD = torch.tensor([1, 5, 5]), torch.tensor([1, ROWS, 5])


@pytest.fixture(params=["on a plan", "call by call"])
def either_way(request, monkeypatch):
    if request.param == "call by call":
        monkeypatch.setattr(BackendStage, "_add_plan", lambda *_, **__: None)


class Training:
    def __init__(self):
        self.table = nn.Embedding(ROWS, WIDTH)
        self.weight = self.table.weight
        self.optimizer = torch.optim.SGD([self.weight], lr=0.1, momentum=0.9)

    def step(self, ids):
        self.optimizer.zero_grad()
        return self.learn(self.table(ids))

    def learn(self, vectors):
        loss = vectors.square().sum()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def state(self):
        tensors = (
            self.weight,
            self.weight.grad,
            self.optimizer.state[self.weight]["momentum_buffer"],
        )
        return [x if x is None else x.detach().clone() for x in tensors]


def test_no_weight_is_copied_for_an_undo(either_way, monkeypatch):
    saved = []
    monkeypatch.setattr(Journal, "save_tensors", lambda _, *tensors: saved.extend(tensors))

    def scenario(wrap):
        step = wrap((training := Training()).step)
        return [step(GOOD) for _ in range(5)], training.state()

    as_in_eager(scenario, hits=3)
    assert not saved


def test_a_recording_frees_the_old_gradient_when_eager_does():
    training, freed = Training(), []
    training.step(GOOD)
    old = torch.multiprocessing.reductions.StorageWeakRef(training.weight.grad.untyped_storage())
    look = graphtap.pure(lambda x: (freed.append(old.expired()), x + 0)[1])

    @graphtap.compile
    def step(ids):
        training.optimizer.zero_grad()
        return training.learn(look(training.table(ids)))

    step(GOOD)
    assert freed == [True]


def test_the_new_gradient_takes_the_memory_of_the_old():
    step = graphtap.compile((training := Training()).step)
    for _ in range(3):
        step(GOOD)
    old = torch.multiprocessing.reductions.StorageWeakRef(training.weight.grad.untyped_storage())
    step(GOOD)
    assert training.weight.grad.untyped_storage()._cdata == old.cdata
    assert not spares._spares


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda x: x, torch.clone),
        (lambda x: x[1], torch.clone),
        (torch.Tensor.detach, torch.clone),
        (torch.Tensor.numpy, torch.tensor),
        (torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage).clone()),
    ],
    ids=["itself", "view", "detached", "array", "storage"],
)
def test_an_old_gradient_that_the_user_kept_stays_as_it_was(keep, read):
    def scenario(wrap):
        step = wrap((training := Training()).step)
        for _ in range(4):
            step(GOOD)
        kept = keep(training.weight.grad)
        step(GOOD + 1)
        return read(kept), training.state()

    as_in_eager(scenario, hits=3)


@pytest.mark.parametrize("discards_first", [True, False])
def test_a_bad_index_leaves_what_eager_would(either_way, discards_first):
    def scenario(wrap):
        training = Training()

        def discarding_later(ids):
            vectors = training.table(ids)
            training.optimizer.zero_grad()
            return training.learn(vectors)

        step = wrap(training.step if discards_first else discarding_later)
        batches = [GOOD] * 4 + [BAD, GOOD, GOOD]
        return [(outcome(step, ids), training.state()) for ids in batches]

    as_in_eager(scenario, hits=3)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_step_that_runs_again_finds_the_gradient_that_it_would_have(keeps):
    def scenario(wrap):
        training = Training()

        @wrap
        def step(ids):
            had_one, old = training.weight.grad is not None, training.weight.grad if keeps else None
            training.optimizer.zero_grad()
            if ids.sum() > 100:
                return had_one, old
            return training.learn(training.table(ids))

        batches = [GOOD] * 4 + [GOOD + 100, GOOD, GOOD, GOOD + 100]
        return [(step(ids), training.state()) for ids in batches]

    as_in_eager(scenario, hits=3)


def test_a_rate_that_overflows_leaves_what_eager_would(either_way):
    def scenario(wrap):
        step, seen = wrap((training := Training()).step), []
        for rate in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 1e50, 0.1):
            training.optimizer.param_groups[0]["lr"] = rate
            seen.append((outcome(step, GOOD), training.state()))
        return seen

    as_in_eager(scenario, hits=3)


def test_an_error_among_unsaved_writes_does_not_repeat_them(monkeypatch):
    monkeypatch.setattr(BackendStage, "_add_plan", lambda *_, **__: None)
    monkeypatch.setattr(final_stage, "can_fail", lambda *_: False)  # as if memory ran out
    count, table = torch.zeros(2), torch.zeros(ROWS)

    @graphtap.compile
    def step(ids):
        count.add_(1)
        return table[ids]

    step(GOOD), step(GOOD)
    with pytest.raises(IndexError):
        step(BAD)
    assert count.tolist() == [3, 3] and graphtap.explain(step).hits == 1
