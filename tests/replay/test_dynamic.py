"""Sizes and numbers that vary."""

import math

import pytest
import torch
import transformers as hf
import workloads
from torch.testing import assert_close

import graphtap


def attend(x):
    length, width = x.shape
    future = torch.ones(length, length, dtype=torch.bool).triu(1)
    return (x @ x.T / math.sqrt(width)).masked_fill(future, -math.inf).softmax(-1) @ x, length + 1


@pytest.mark.parametrize(
    ("dynamic", "traces"), [(None, 2), (True, 1), ({"x": ["length", None]}, 1), (False, 6)]
)
def test_dynamic_decides_how_many_traces_six_lengths_need(dynamic, traces):
    fast = graphtap.compile(attend, backend="reference", dynamic=dynamic)
    for length in (3, 4, 5, 1, 0, 9):
        x = torch.randn(length, 4)
        assert_close(fast(x), attend(x))
    assert graphtap.explain(fast).traces == traces


def test_a_thousand_lengths_share_traces_and_plans():
    def program(x):
        return (x.sin() * x.shape[0]).sum(-1)[1:]

    fast = graphtap.compile(program)
    for length in range(1000):
        x = torch.randn(length, 3)
        assert_close(fast(x), program(x), rtol=1e-4, atol=1e-3)
    assert graphtap.explain(fast).traces <= 3 and graphtap.explain(fast).hits >= 997


def test_sizes_that_were_equal_are_not_tied():
    fast = graphtap.compile(lambda x, y: (x.sum(0), y.new_ones(len(y) + x.shape[0])), dynamic=True)
    for a, b in [(4, 4), (4, 4), (5, 5), (3, 7)]:
        total, ones = fast(torch.ones(a), torch.ones(b))
        assert (total.item(), len(ones)) == (a, a + b)
    assert graphtap.explain(fast).traces == 1


def looping(x):
    return [x * i for i in range(x.shape[0])]


def test_explain_names_the_line_that_specialised_on_a_size():
    fast = graphtap.compile(looping, backend="reference", dynamic=True)
    fast(torch.ones(3))
    assert f"specialised to 3 at {__file__}:{looping.__code__.co_firstlineno + 1}" in str(
        graphtap.explain(fast)
    )


def test_a_captured_graph_runs_at_other_sizes():
    graph = graphtap.capture(
        lambda x: attend(x)[0], torch.randn(3, 4), dynamic={"x": {0: "length"}}
    )
    assert "%x: float32[length, 4] = input" in str(graph)
    x = torch.randn(7, 4)
    assert_close(graph(x), attend(x)[0])
    with pytest.raises(graphtap.GraphtapError, match="depended on a value that was 3"):
        graphtap.capture(looping, torch.ones(3), dynamic=True)(torch.ones(4))


def tiny_t5():
    config = hf.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
    config.decoder_start_token_id = 0
    return hf.T5ForConditionalGeneration(config).eval()


def tiny_llama():
    return workloads.build("llama_tiny")[0].model


def pretrained(cls, name):
    return pytest.param(
        lambda: getattr(hf, cls).from_pretrained(name).eval(),
        "native",
        marks=pytest.mark.slow,
        id=name,
    )


STRATEGIES = {"greedy": {}, "sampling": {"do_sample": True}, "beams": {"num_beams": 2}}


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        (tiny_llama, "native"),
        (tiny_t5, "reference"),
        pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"),
        pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
    ],
)
def test_generate_replays_its_decode_steps(build, backend):
    model, steps = build(), 12
    ids = torch.randint(3, 100, (2, 6))
    inputs = {
        "input_ids": ids,
        "attention_mask": (torch.arange(6) >= torch.tensor([[0], [2]])).long(),
        "pad_token_id": 0,
    }
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(2, 80, 3000), "language": "en"}
    fast = graphtap.compile(model, backend=backend)
    for options in STRATEGIES.values():
        tokens, before = [], graphtap.explain(fast).hits
        for each in (model, fast):
            torch.manual_seed(1)
            tokens.append(
                each.generate(**inputs, **options, min_new_tokens=steps, max_new_tokens=steps)
            )
        assert torch.equal(*tokens)
        assert graphtap.explain(fast).hits - before >= steps - 3, graphtap.explain(fast)
