"""What a deployer asks of a file: its names, its opset, and the sizes that it takes."""

import copy
import math
import re
from pathlib import Path

import onnx
import pytest
import torch
import transformers as hf
from export.files import assert_runs_like, load
from torch import nn

import graphtap
from graphtap import ExportError, GraphtapError

slow = pytest.mark.slow


def attend(x, cache, mask):
    keys = [torch.cat([layer["keys"], x]) for layer in cache["layers"]]
    return x @ (sum(keys) * mask[:, None]).T


def attend_inputs(past, new):
    layers = [{"keys": torch.randn(past, 2)} for _ in range(2)]
    return torch.randn(new, 2), {"layers": layers}, torch.rand(past + new)


@pytest.mark.parametrize(
    "cache",
    [{"cache.layers.*.keys": ["past"]}, {"cache": {"layers": {"*": {"keys": {0: "past"}}}}}],
)
def test_a_pattern_names_many_tensors(cache):
    graph = graphtap.capture(attend, attend_inputs(3, 2), dynamic=cache)
    assert [value.dims for value in graph.inputs] == [(), ("past", None), ("past", None), ()]


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=slow)])
@pytest.mark.parametrize("example", [(0, 1), pytest.param((3, 2), marks=slow)])
def test_a_relation_ties_sizes_and_a_cache_may_be_empty(example, suffix, tmp_path):
    dynamic = {"x": ["new"], "cache.*": ["past"], "mask": ["past + new"]}
    path = tmp_path / f"m{suffix}"
    report = graphtap.capture(attend, attend_inputs(*example), dynamic=dynamic).save(path)
    assert report.dimensions["past"] == (0, None) and set(report.dimensions) == {"past", "new"}
    for sizes in [(0, 4), (5, 1)]:
        assert_runs_like(path, attend, *attend_inputs(*sizes))
    with pytest.raises(Exception, match=r"past . new|Guard failed|Expected input"):
        load(path)(*attend_inputs(3, 2)[:2], torch.ones(1))


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ({"cache.layers.*.key": ["past"]}, r"no tensor among.*'cache\.layers\.\d\.keys'"),
        ({"x": ["new"], "mask": ["past + new"]}, "none is named 'past'"),
        ({"x": ["new"], "mask": ["2 * new"]}, "which is 4, but the example has 5"),
        ({"x": ["new"], "mask": ["new + len(x)"]}, "not understood"),
    ],
)
def test_a_bad_pattern_or_relation_is_refused_at_capture(dynamic, message):
    with pytest.raises(GraphtapError, match=message):
        graphtap.capture(attend, attend_inputs(3, 2), dynamic=dynamic)


def scaled(x, scale):
    if (scale < 0).any():
        raise ValueError("the scale is negative")
    return {"sum": x.sum() * scale, "scaled": x.relu() * scale}


@pytest.mark.parametrize("opset", [17, pytest.param(18, marks=slow), pytest.param(23, marks=slow)])
def test_names_and_opset(opset, tmp_path):
    path, args = tmp_path / "m.onnx", (torch.randn(3), torch.ones(3))
    report = graphtap.capture(scaled, args).save(
        path, opset_version=opset, input_names=["image"], output_names={"scaled": "y"}
    )
    model = onnx.load(path)
    assert [slot.name for slot in model.graph.input] == report.inputs == ["image", "scale"]
    assert [slot.name for slot in model.graph.output] == report.outputs == ["sum", "y"]
    assert {each.domain: each.version for each in model.opset_import}[""] == opset
    assert_runs_like(path, scaled, torch.randn(3), torch.rand(3))
    with pytest.raises(Exception, match="the scale is negative"):
        load(path)(torch.ones(3), -torch.ones(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": 9}, "13 or more"),
        ({"input_names": ["a", "b", "c"]}, "too many.*x, scale"),
        ({"output_names": {"total": "y"}}, "'total', which is not there.*sum, scaled"),
        ({"output_names": ["scale"]}, "two of .* 'scale'"),
    ],
)
def test_bad_names_and_opsets(options, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        graphtap.capture(scaled, (torch.ones(3), torch.ones(3))).save(
            tmp_path / "m.onnx", **options
        )


def test_a_pt2_file_takes_the_keywords_that_were_captured(tmp_path):
    def program(x, y, z, scale=1):
        return (x - y if x.sum() > 0 else x) / z * scale

    x, y, z = torch.rand(3, 2)
    graphtap.capture(program, x, {"z": z, "y": y, "scale": 2}).save(tmp_path / "m.pt2")
    module = torch.export.load(tmp_path / "m.pt2").module()
    torch.testing.assert_close(module(z, y=x, z=y), program(z, x, y, 2))


def test_a_product_of_int8_matrices_in_onnx(tmp_path):
    def matrices():
        return (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(20, 16), (16, 8)])

    graphtap.capture(lambda a, b: torch._int_mm(a, b), tuple(matrices())).save(tmp_path / "m.onnx")
    for a, b in (matrices(), [x.fill_(-128) for x in matrices()]):
        assert torch.equal(load(tmp_path / "m.onnx")(a, b)[0], a.int() @ b.int())


@slow
@torch.no_grad()
def test_a_model_with_dynamic_int8_in_onnx(tmp_path):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(model := nn.Sequential(nn.Linear(32, 16)), Int8DynamicActivationInt8WeightConfig())
    graphtap.capture(model, torch.randn(20, 32)).save(tmp_path / "m.onnx")
    assert_runs_like(tmp_path / "m.onnx", model, torch.randn(20, 32))


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(vocab_size=30, eos_token_id=7, initializer_range=0.5, **sizes, **heads)
    return hf.LlamaForCausalLM(config).eval()


def tiny_gpt2():
    config = hf.GPT2Config(
        vocab_size=30, n_embd=16, n_layer=1, n_head=2, eos_token_id=7, initializer_range=0.5
    )
    return hf.GPT2LMHeadModel(config).eval()


def step_inputs(model, batch, past, new):
    cache = model(torch.randint(30, (batch, max(past, 1)))).cache
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, :past], layer.values[:, :, :past]
    mask = torch.ones(batch, past + new, dtype=torch.long)
    mask[1:, : past // 2] = 0
    return {
        "input_ids": torch.randint(30, (batch, new)),
        "attention_mask": mask,
        "cache": cache,
    }


@slow
@pytest.mark.parametrize(
    ("build", "example", "suffix"),
    [
        (tiny_llama, (1, 5, 1), ".onnx"),
        (tiny_llama, (2, 0, 3), ".pt2"),
        (tiny_gpt2, (2, 3, 2), ".onnx"),
    ],
)
@torch.no_grad()
def test_one_decoder_step_serves_the_prompt_and_each_token(build, example, suffix, tmp_path):
    model, path = build(), tmp_path / f"m{suffix}"

    def step(input_ids, attention_mask, cache):
        return model(input_ids, attention_mask=attention_mask, cache=cache)

    dynamic = {
        "input_ids": ["batch", "new"],
        "attention_mask": ["batch", "past + new"],
        "cache.layers.*": ["batch", None, "past"],
    }
    args = tuple(step_inputs(model, *example).values())
    report = graphtap.capture(step, args, dynamic=dynamic).save(path)
    assert not report.assumptions
    assert report.dimensions["past"] == (0, None) and report.dimensions["new"] == (1, None)
    for sizes in [(1, 0, 6), (1, 0, 1), (3, 7, 1), (2, 4, 5)]:
        assert_runs_like(path, step, *copy.deepcopy(step_inputs(model, *sizes)).values())


class Running(nn.Module):
    def __init__(self, is_branching):
        super().__init__()
        self.is_branching = is_branching
        self.register_buffer("mean", torch.ones(3))

    def forward(self, x, cache):
        cache += x
        if not self.is_branching or x.sum() > 0:
            self.mean.lerp_(x, 0.5)
        return x - self.mean + cache


@pytest.mark.parametrize("is_branching", [False, pytest.param(True, marks=slow)])
def test_what_is_written_can_be_state_in_core_ml(is_branching, tmp_path):
    import coremltools as ct

    from graphtap.export.coreml.mil import Program

    model, path = Running(is_branching), tmp_path / "m.mlpackage"
    graph = graphtap.capture(model, (torch.ones(3), torch.randn(3)))
    with pytest.raises(
        ExportError, match=r"'x', which is no tensor that can be state.*cache, mean"
    ):
        graph.save(path, state=["x"])
    report = graph.save(path, state=["mean", "cache"])
    assert (report.inputs, report.outputs, report.state) == (["x"], ["output"], ["cache", "mean"])
    saved = ct.models.MLModel(str(path), skip_model_load=True)
    assert {"cache", "mean"} <= {slot.name for slot in saved.get_spec().description.state}
    program, cache = Program(saved), torch.zeros(3)
    state = program.make_state()
    for x in (torch.rand(3), -torch.rand(3), torch.rand(3)):
        got = program.predict({"x": x.numpy()}, state)["output"]
        torch.testing.assert_close(torch.tensor(got), model(x, cache), rtol=0, atol=3e-3)


@slow
@pytest.mark.filterwarnings("ignore:.*The other path is not in the file")
@torch.no_grad()
def test_greedy_generate_is_one_file(tmp_path):
    model, path = tiny_llama(), tmp_path / "m.onnx"

    def generate(ids, mask):
        options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
        return model.generate(ids, attention_mask=mask, **options)

    ids = torch.randint(1, 30, (2, 5))
    model.generation_config.eos_token_id = int(generate(ids[:1], torch.ones(1, 5).long())[0, 8])
    dynamic = {"*": ["batch", "length"]}
    graphtap.capture(generate, (ids, torch.ones_like(ids)), dynamic=dynamic).save(path)
    run, counts = load(path), set()
    others = [torch.randint(1, 30, shape) for shape in [(1, 1), (3, 9), (2, 20), *[(1, 4)] * 8]]
    for prompt in [ids[:1], *others]:
        length, mask = prompt.shape[1], torch.ones_like(prompt)
        mask[1:, : length // 2] = 0
        tokens = run(prompt, mask)[0]
        assert torch.equal(tokens, generate(prompt, mask))
        counts.add(tokens.shape[1] - length)
    assert 12 in counts and len(counts) > 1  # some stop early


@slow
def test_the_guide_to_a_decoder_step(tmp_path, monkeypatch):
    """With only the first layer of its model."""
    page = (Path(__file__).parents[2] / "docs/guides/decoders.md").read_text()
    script = "\n".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)[:2])
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        exec(script.replace('").eval()', '", n_layer=1).eval()'), scope := {})
    tokens = torch.tensor(scope["tokens"])
    wanted = scope["model"].generate(tokens[:, :-8], max_new_tokens=8, do_sample=False)
    assert torch.equal(tokens, wanted) and scope["report"].dimensions["past"][0] == 0


@slow
def test_a_size_may_equal_the_one_that_it_is_padded_to(tmp_path):
    def padded(x):
        result = x.new_zeros(3, *(math.ceil(size / 4) * 4 for size in x.shape[1:]))
        result[:, : x.shape[1], : x.shape[2]].copy_(x)
        return result

    graph = graphtap.capture(padded, torch.rand(3, 5, 6), dynamic={"x": [None, "h", "w"]})
    graph.save(tmp_path / "m.onnx")
    for size in [(8, 4), (4, 7), (9, 8)]:
        assert_runs_like(tmp_path / "m.onnx", padded, torch.rand(3, *size))


def test_a_range_ends_where_a_table_does(tmp_path):
    table = torch.randn(1, 40, 2)
    program, path = lambda x: x + table[:, : x.shape[1]], tmp_path / "m.onnx"
    graph = graphtap.capture(program, torch.randn(3, 5, 2), dynamic={"x": [None, "n"]})
    assert graph.save(path).dimensions["n"][1] == 40
    assert_runs_like(path, program, torch.randn(3, 40, 2))
