"""Recording changes no bit of any result."""

import contextlib

import pytest
import torch
import workloads
from specimens import assert_same
from torch import nn

import graphtap
from graphtap.graph.verifier import verify


@pytest.mark.parametrize(
    "name", [workload.__name__ for workload in workloads.SMALL + workloads.LARGE]
)
@torch.no_grad()
def test_workloads(name):
    model, args = workloads.build(name)
    graph = graphtap.capture(model, args)
    verify(graph)
    assert_same(graph.result, model(*args))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_transformer_encoder_with_a_padding_mask(mode):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    first, second = torch.randn(2, 2, 5, 16)
    with mode():
        graph = graphtap.capture(model, first, {"src_key_padding_mask": padding})
        verify(graph)
        assert_same(graph.result, model(first, src_key_padding_mask=padding))
        assert_same(graph(second, padding), model(second, src_key_padding_mask=padding))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.2)
        )
        self.rnn, self.head = nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        x[x < -1] = 0
        return self.head(self.rnn(self.front(x).mT)[0][:, -1])


def train(steps, context, **options):
    torch.manual_seed(0)
    model, losses = Classifier(), []
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with context as graph:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(torch.randn(4, 3, 6)), torch.randint(3, (4,)))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    return graph, (
        losses,
        model.state_dict(),
        optimizer.state_dict()["state"],
        torch.get_rng_state(),
    )


@pytest.mark.parametrize(
    ("steps", "options"), [(100, {}), (3, {"foreach": True}), (3, {"fused": True})], ids=str
)
def test_training(steps, options, tmp_path):
    graph, recorded = train(steps, graphtap.record(values=steps < 100), **options)
    verify(graph)
    assert graph.complete and len(graph.find(target="cross_entropy")) == steps
    assert_same(recorded, train(steps, contextlib.nullcontext(), **options)[1])
    if steps < 100:
        graph.save(tmp_path / "g.json")
        assert str(graphtap.load(tmp_path / "g.json")) == str(graph)


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_7b_llama_on_the_meta_device(use_cache):
    import transformers

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=use_cache)).eval()
        graph = graphtap.capture(model, torch.zeros(1, 128, dtype=torch.long))
    verify(graph)
    assert (
        sum(torch.Size(node.result.shape).numel() for node in graph.find(kind="parameter")) > 6.7e9
    )
    assert graph["lm_head"].result.shape == graph.result.logits.shape == (1, 128, 32000)


def test_a_meta_program_that_needs_a_weight_fails_as_in_eager():
    layer = nn.Linear(2, 2, device="meta")
    with pytest.raises(RuntimeError, match="meta tensors"):
        graphtap.capture(lambda: bool(layer(torch.ones(2, device="meta")).sum()))


@pytest.mark.parametrize(
    "program", [torch.linalg.pinv, lambda x: nn.functional.bilinear(x, x, x[None]) + 1]
)
def test_a_kernel_whose_own_products_are_autocast(program):
    fast, x = graphtap.compile(program), torch.randn(4, 4)
    with torch.autocast("cpu"):
        for _ in range(3):
            torch.testing.assert_close(fast(x), program(x), rtol=0, atol=0)
    assert graphtap.explain(fast).hits == 2
