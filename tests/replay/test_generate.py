"""Decoding: the model's calls are replayed, and so is the Python of the loop around them."""

import re

import pytest
import torch
from scenarios import as_in_eager
from torch import nn

import graphtap

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,  # so that no two tokens are nearly tied
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def sliding():
    return transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES, sliding_window=6))


def experts():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=4))


def encoder_decoder():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=48, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


class Stream:
    """As a streamer that decodes text does, it makes a call that cannot be replayed."""

    def __init__(self):
        self.tokens = []

    def put(self, tokens):
        self.tokens.append(memoryview(tokens.numpy()).tolist())

    def end(self):
        self.tokens.append("end")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CASES = {
    "greedy": (llama, 1, {}),
    "padded batch": (llama, 3, {"eos_token_id": [2, 5, 7, 11]}),
    "sampling": (llama, 2, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}),
    "beam search": (llama, 2, {"num_beams": 3}),
    "streaming": (llama, 1, {"streamer": Stream}),
    "sliding window": (sliding, 2, {}),
    "experts": (experts, 2, {}),
    "encoder and decoder": (encoder_decoder, 2, {}),
}
QUICK = [(case, "reference") for case in ("padded batch", "sampling", "beam search", "streaming")]


@pytest.mark.parametrize(("case", "backend"), [*QUICK, *(slow(case, "native") for case in CASES)])
def test_generate(case, backend):
    make, batch, options = CASES[case]
    compiled = []

    def scenario(wrap):
        compiled.append(fast := wrap(make().eval()))
        seen = []
        for length in (4, 4, 5):
            ids = torch.randint(3, 48, (batch, length))
            mask = torch.arange(length) >= torch.arange(batch)[:, None]
            given = options | {"streamer": Stream()} if "streamer" in options else options
            counts = {"min_new_tokens": 7, "max_new_tokens": 10, "pad_token_id": 0}
            seen.append(fast.generate(ids, attention_mask=mask.long(), **counts, **given))
            seen += [vars(given["streamer"])] if "streamer" in given else []
        return [seen, torch.rand(1)]

    as_in_eager(scenario, hits=14, backend=backend, freeze=True)
    assert re.search(r"some lines of .*: \d\d of", str(graphtap.explain(compiled[-1])))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4).requires_grad_(False)
        self.temperature, self.steps = 1.0, 0

    def forward(self, x):
        return self.linear(x).tanh() * 2

    def decode(self, x, count, callback=lambda x: None):
        x = x.sin().cos().exp()
        for _ in range(count):
            scores = self(x)
            x = (scores / self.temperature).softmax(-1) + torch.rand(4)
            self.steps += 1
            callback(x)
        return x


def replayed_lines(fast):
    return re.findall(r"some lines of decode .*: (\d+) of", str(graphtap.explain(fast)))


def test_only_the_loop_is_replayed_and_it_follows_state():
    compiled = []

    def scenario(wrap):
        compiled.append(fast := wrap(Decoder()))
        seen = []
        for fast.temperature in (1.0, 1.0, 0.5, 0.25):
            seen += [fast.decode(torch.randn(2, 4), 8), fast.steps]
        return seen

    as_in_eager(scenario, hits=31, backend="reference")
    (hits,) = replayed_lines(compiled[-1])
    assert int(hits) >= 18


def test_a_short_loop_is_left_alone():
    fast = graphtap.compile(Decoder(), backend="reference")
    for _ in range(8):
        fast.decode(torch.randn(2, 4), 3)
    assert graphtap.explain(fast).hits == 23 and not replayed_lines(fast)


def test_fullgraph_is_about_the_model_and_not_the_loop():
    def scenario(wrap):
        fast, seen = wrap(Decoder()), []

        def callback(x):
            seen.append(memoryview(x.numpy()).nbytes)

        return [fast.decode(torch.randn(2, 4), 8, callback) for _ in range(3)], seen

    as_in_eager(scenario, hits=23, backend="reference", fullgraph=True)
