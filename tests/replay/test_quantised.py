"""Models that torchao or torch.ao has quantised."""

import pytest
import torch
from scenarios import as_in_eager
from torch import nn

CONFIGS = {
    "int8": lambda q: q.Int8WeightOnlyConfig(),
    "int8 with activations": lambda q: q.Int8DynamicActivationInt8WeightConfig(),
    "intx": lambda q: q.IntxWeightOnlyConfig(),
    "int4 with activations": lambda q: q.Int8DynamicActivationIntxWeightConfig(
        torch.int4, q.PerGroup(32)
    ),
}


def all_slow_but(quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != quick)) for name in CONFIGS]


def by_torchao(model, config):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, CONFIGS[config](quantization))
    return model.eval()


def perceptron():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))


@pytest.mark.parametrize("config", all_slow_but("int8 with activations"))
@torch.no_grad()
def test_torchao_at_open_sizes_and_with_new_weights(config):
    def scenario(wrap):
        fast = wrap(model := by_torchao(perceptron(), config))
        seen = [fast(torch.randn(2, length, 64)) for length in (3, 4, 5, 6)]
        model.load_state_dict(by_torchao(perceptron(), config).state_dict())
        return [*seen, fast(torch.randn(2, 7, 64))]

    as_in_eager(scenario, hits=3, freeze=True)


@pytest.mark.parametrize("config", all_slow_but("int4 with activations"))
def test_torchao_through_generate(config):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
    llama = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)

    def scenario(wrap):
        fast = wrap(by_torchao(transformers.LlamaForCausalLM(llama), config))
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}
        return fast.generate(torch.randint(3, 64, (1, 5)), **options)

    as_in_eager(scenario, hits=5, backend="reference")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        y = self.head(self.lstm(x)[0])
        return y.tanh() if y.sum() > -100 else y  # so neither layer may be a commit point


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@torch.no_grad()
def test_dynamic_quantisation(dtype):
    quantization = pytest.importorskip("torch.ao.quantization")

    def scenario(wrap):
        model, other = (quantization.quantize_dynamic(Recurrent(), dtype=dtype) for _ in range(2))
        fast = wrap(model)
        seen = [fast(torch.randn(length, 2, 8)) for length in (3, 4, 5, 6)]
        model.head.set_weight_bias(other.head.weight(), other.head.bias())
        return [*seen, fast(torch.randn(6, 2, 8))]

    as_in_eager(scenario, hits=2)
