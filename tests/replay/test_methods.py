"""Any method of a compiled object replays the modules under it."""

import copy
import functools
import inspect
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphtap

compiled = functools.partial(graphtap.compile, backend="reference")
entered = mock.Mock()


def traced(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x, scale=2):
        return self.linear(x).tanh() * scale


class DecoratedBlock(Block):
    @traced
    @torch.no_grad()
    def forward(self, x, scale=2):
        return self.linear(x).tanh() * scale


class Model(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.encoder, self.decoder = block(), block()

    def forward(self, x):
        return self.decoder(x).sin()

    def generate(self, x, steps=3):
        entered()  # which cannot be replayed
        x = self.encoder(x)
        for _ in range(steps):
            x = self(x)
        return x

    def encode(self, x):
        return self.encoder.forward(x, scale=3)

    def stream(self, x):
        while x is not None:
            x = yield self.encoder(x)
        return "done"

    def itself(self):
        return self


class Adapter(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.base = model

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.base, name)


class Service:
    def __init__(self):
        self.model, self.offset = Block(), 0

    def predict(self, x):
        return self.model(x) + self.offset


def inner_hits(fast):
    frames = fast._graphtap.inner.frames.values()
    return {frame.owner: frame.replayer.statistics.hits for frame in frames}


def agree(ours, theirs, calls=4):
    for x in torch.randn(calls, 2, 4):
        assert_close(ours(x), theirs(x))


def test_a_method_replays_the_module_and_its_submodules():
    fast = compiled(model := Model())
    agree(fast.generate, model.generate)
    assert graphtap.explain(fast).hits == 11 and inner_hits(fast) == {model.encoder: 3}


@pytest.mark.parametrize("block", [Block, DecoratedBlock])
def test_a_submodule_may_be_entered_by_its_forward(block):
    fast = compiled(model := Model(block))
    model.encoder.register_forward_hook(lambda *_: 1 / 0)
    agree(fast.encode, model.encode)
    assert inner_hits(fast) == {model.encoder: 3}


@pytest.mark.parametrize("block", [Block, DecoratedBlock])
def test_forward_is_a_call_of_the_program_without_its_hooks(block):
    fast = compiled(model := block())
    model.register_forward_hook(lambda module, args, result: result + 1)
    agree(fast.forward, model.forward)
    assert graphtap.explain(fast).hits == 3
    agree(fast, model)
    assert (graphtap.explain(fast).hits, graphtap.explain(fast).misses) == (6, 2)


def test_a_method_that_an_adapter_hands_on():
    fast = compiled(adapter := Adapter(Model()))
    agree(fast.generate, adapter.generate)
    assert inner_hits(fast) == {adapter.base: 11, adapter.base.encoder: 3}
    assert not hasattr(fast, "absent")


def test_an_object_that_holds_a_model():
    fast = compiled(service := Service())
    agree(fast.predict, service.predict)
    fast.offset = 5
    agree(fast.predict, service.predict)
    assert service.offset == 5 and inner_hits(fast) == {service.model: 7}


def test_a_generator_method():
    fast = compiled(model := Model())
    first = torch.randn(2, 4)
    stream = fast.stream(first)
    assert_close(next(stream), model.encoder(first))
    agree(stream.send, model.encoder)
    with pytest.raises(StopIteration, match="done"):
        stream.send(None)
    assert inner_hits(fast) == {model.encoder: 4}
    next(stream := fast.stream(first))
    with pytest.raises(KeyError):
        stream.throw(KeyError())


def test_a_method_looks_like_the_originals():
    fast = compiled(model := Model())
    for name in ("generate", "forward"):
        assert inspect.signature(getattr(fast, name)) == inspect.signature(getattr(model, name))
        assert getattr(fast, name) == getattr(fast, name)
        assert getattr(type(fast), name) is getattr(Model, name)
    assert fast.itself() is fast and fast.generate.__name__ == "generate"
    agree(copy.deepcopy(fast).generate, model.generate)


def test_methods_that_call_no_module_do_not_switch_the_others_off():
    fast = compiled(model := Model())
    for _ in range(40):
        fast.itself()
    agree(fast.encode, model.encode)
    assert inner_hits(fast) == {model.encoder: 3}


def test_a_patch_of_the_class_is_followed_inside_another_compiled_program(monkeypatch):
    fast = compiled(model := Model())
    outer = compiled(lambda x: fast.encode(x) + fast.forward(x), fullgraph=True)
    for patch in (Model.encode, lambda self, x: self.decoder(x) * 7):
        monkeypatch.setattr(Model, "encode", patch)
        agree(outer, lambda x: model.encode(x) + model(x))
        agree(fast.encode, model.encode)
    assert graphtap.explain(outer).hits == 6


def test_a_forward_that_is_replaced_on_the_instance():
    fast = compiled(model := Block())
    reference, original = copy.deepcopy(model), fast.forward
    fast.forward = lambda x: original(x) + 1
    agree(fast, lambda x: reference(x) + 1)
    agree(fast.forward, lambda x: reference(x) + 1)
    assert graphtap.explain(fast).hits >= 5


def test_requests_of_any_size_share_the_first_trace():
    class Encoder(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).tanh().mean(1)

        def encode(self, ids):
            return self(ids)

    fast = compiled(model := Encoder(10, 4).requires_grad_(False))
    for shape in [(2, 5), (2, 7), (3, 4), (1, 9)]:
        ids = torch.randint(10, shape)
        assert_close(fast.encode(ids), model.encode(ids))
    assert (graphtap.explain(fast).hits, graphtap.explain(fast).traces) == (3, 1)


def test_once_a_length_has_changed_so_may_the_batch():
    fast = compiled(model := Block())
    for shape in [(2, 5, 4), (2, 7, 4), (3, 6, 4)]:
        assert_close(fast(x := torch.randn(shape)), model(x))
    assert (graphtap.explain(fast).hits, graphtap.explain(fast).traces) == (1, 2)


def test_other_threads_run_python_beside_a_long_recording():
    has_begun, may_end = threading.Event(), threading.Event()

    @graphtap.pure
    def stall():
        if threading.current_thread() is recorder:
            has_begun.set()
            assert may_end.wait(30)

    def program(x):
        stall()
        return x.sin() * 2

    fast, x = compiled(program), torch.randn(3)
    (recorder := threading.Thread(target=fast, args=(x,))).start()
    assert has_begun.wait(30)
    try:
        for _ in range(20):
            assert_close(fast(x), x.sin() * 2)
        assert recorder.is_alive()
    finally:
        may_end.set()
        recorder.join()
    assert_close(fast(x), x.sin() * 2)
    assert fast._graphtap.replayer.statistics.recordings == graphtap.explain(fast).hits == 1
