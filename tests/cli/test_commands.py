import json
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from viewer import subjects

import graphtap
from graphtap.cli import main

MODEL = """
import torch
from torch import nn

print("loading")

class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.Dropout(), nn.Linear(width, 2))

    def forward(self, x, mask=None):
        return self.body(x) if mask is None else self.body(x)[mask]

def with_inputs():
    return Net(), torch.ones(3, 4)

def root(x):
    return (-x.abs()).sqrt()

plain = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    (tmp_path / "net.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line, *more):
        try:
            status = main([*line.split(), *more])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield call
    sys.modules.pop("net", None)


@pytest.mark.parametrize(
    "command", ["", "show", "run", "profile", "diff", "bench", "explain", "export"]
)
def test_help_shows_examples(cli, command):
    status, out, _ = cli(f"{command} --help")
    assert status == 0 and f"examples:\n  graphtap {command}" in out


@pytest.mark.parametrize(
    "model",
    ["net.py:Net -i 3x4", "net:Net -i x=3,4", "net.py:with_inputs", "net.py:Net(8) --meta -i 3x4"],
)
def test_show_prints_plain_text_in_a_pipe(cli, model):
    status, out, err = cli(f"show {model}")
    assert (status, err) == (0, "")
    assert (
        "Net: 58 parameters, 288 FLOP, 3 calls" in out and "float32[3, 8]" in out and out.isascii()
    )


def test_show_writes_a_file_and_reads_a_saved_graph(cli):
    assert cli("show net.py:Net -i 3x4 -i mask=3:bool -o g.json")[0] == 0
    status, out, err = cli("show g.json -o g.svg --depth 0 --json")
    assert (
        status == 0 and "Wrote g.svg" in err and "self.body(x)[mask]" in Path("g.svg").read_text()
    )
    assert [child["name"] for child in json.loads(out)["children"]][:3] == ["x", "mask", "body"]


def test_show_finds_the_first_nan(cli):
    assert "NaN born here: %sqrt" in cli("show net.py:root -i 3 --values")[1]


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "input_ids": lambda: hf.LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=20, **SIZES),
    "pixel_values": lambda: hf.ViTConfig(image_size=32, **SIZES),
    "input_ids decoder_input_ids": lambda: hf.T5Config(num_layers=1),
    "input_features decoder_input_ids": lambda: hf.WhisperConfig(
        encoder_layers=1, decoder_layers=1
    ),
    "input_ids pixel_values": lambda: hf.CLIPConfig(text_config=SIZES, vision_config=SIZES),
}


@pytest.mark.parametrize("inputs", CONFIGS)
def test_meta_needs_only_a_config_and_infers_inputs(cli, inputs):
    CONFIGS[inputs]().save_pretrained("folder")
    status, out, _ = cli("show folder --meta --json")
    assert status == 0, out
    assert [
        child["name"] for child in json.loads(out)["children"] if child["kind"] == "input"
    ] == inputs.split()


def test_a_folder_with_weights(cli):
    CONFIGS["input_ids"]().save_pretrained("folder")
    assert "--meta" in cli("show folder")[2]
    hf.LlamaForCausalLM(CONFIGS["input_ids"]()).save_pretrained("folder")
    assert "float32[2, 5, 20]" in cli("show folder -i 2x5:int64")[1]


def test_profile(cli):
    status, out, _ = cli("profile net.py:Net -i 3x4 --runs 2 -o p.html --json")
    result = json.loads(out)
    assert status == 0 and result["runs"] == 2 and result["nodes"]["body.0"]["flops"] == 192
    assert '"times":[[' in Path("p.html").read_text()
    assert "spread" in cli("profile net.py:Net -i 3x4")[1]


def test_diff_exits_with_one_on_a_difference(cli):
    assert cli("diff net.py:Net net.py:Net -i 3x4")[0] == 0
    status, out, _ = cli("diff net.py:Net -i 3x4")
    assert status == 1 and "body.1 (net.py:13): training: False -> True" in out
    status, out, _ = cli("diff net.py:Net net.py:Net(16) -i 3x4 --json -o d.html")
    assert (
        status == 1
        and json.loads(out)["differences"][0]["text"] == "float32[8, 4] -> float32[16, 4]"
    )


def test_diff_of_a_saved_graph_and_code(cli):
    cli("show net.py:Net -i 3x4 --values -o g.json")
    assert cli("diff g.json net.py:Net -i 3x4")[0] == 0
    assert cli("diff g.json net.py:Net -i 3x4 --train")[0] == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("other.PY", MODEL.encode(), ""),
        ("other.py", MODEL.replace("\n", "\r\n").encode("utf-8-sig"), ""),
        ("other.py", MODEL.encode("utf-16"), "other.py"),
        (
            "other.py",
            MODEL.replace("import ", "import\N{NO-BREAK SPACE}").encode(),
            "other.py:2: SyntaxError",
        ),
        ("other.py", b"from . import layers", "relative imports. Name it with its package"),
    ],
    ids=["capitals", "windows", "utf-16", "pasted", "relative"],
)
def test_model_files_as_people_save_them(cli, monkeypatch, name, text, message):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path(name).write_bytes(text)
    status, out, err = cli(f"show {name}:Net -i 3x4")
    assert (status == 2 and message in err) if message else (status == 0 and "58 parameters" in out)


@pytest.mark.parametrize(
    "text", ["", '{"model_type": "lama"}', '{"model_type": "llama", "hidden_size": "n/a"}']
)
def test_a_bad_config_is_named(cli, text):
    Path("config.json").write_text(text)
    status, _, err = cli("show . --meta")
    assert status == 2 and "cannot read its config.json" in err


def test_bench_and_explain(cli):
    status, out, _ = cli("bench net.py:Net -i 3x4 --seconds 0 --json")
    result = json.loads(out)
    assert (
        status == 0 and result["equal"] and result["replayed"] and result["graphtap"]["seconds"] > 0
    )
    assert result["inputs"] == {"x": "float32[3, 4]"} and result["dtypes"] == ["float32"]
    assert json.loads(cli("explain net.py:Net -i 3x4 --json -o why.html")[1])["hits"] == 4
    assert "4 of 5 calls replayed" in Path("why.html").read_text(encoding="utf-8")


WRITER = """
import torch
class Writer(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
    def forward(self, x):
        return super().forward(x).tanh() + x
    def generate(self, x, max_new_tokens):
        return [x := self(x) for _ in range(max_new_tokens)]
"""


def test_bench_times_generate(cli):
    Path("writer.py").write_text(WRITER)
    status, out, _ = cli("bench writer.py:Writer -i 3x4 --generate 5 --seconds 0")
    assert status == 0 and "x float32[3, 4]" in out and "for 5 new tokens" in out
    assert "not replayed" not in out
    status, _, error = cli("bench net.py:Net -i 3x4 --generate 5")
    assert status == 2 and "no generate()" in error


@pytest.mark.parametrize("fault", [1.01, torch.nan])
def test_bench_fails_on_a_wrong_result(cli, monkeypatch, fault):
    real = graphtap.compile
    monkeypatch.setattr(
        graphtap, "compile", lambda program, freeze: real(lambda x: program(x) * fault)
    )
    status, out, _ = cli("bench net.py:Net -i 3x4 --seconds 0")
    assert status == 1 and "DIFFER" in out


def test_export(cli):
    status, out, _ = cli("export net.py:Net -i 3x4 --dynamic x=rows,_ -o m.pt2")
    assert status == 0 and "verified" in out and "dimension rows" in out
    assert torch.export.load("m.pt2").module()(torch.ones(5, 4)).shape == (5, 2)


@pytest.mark.slow
def test_the_export_of_a_hub_model_takes_what_its_tokenizer_makes(cli):
    import onnxruntime

    name = "sentence-transformers/all-MiniLM-L6-v2"
    status, out, _ = cli(f"export {name} -o m.onnx --opset 18 --json")
    assert status == 0 and json.loads(out)["dimensions"]["length"] == [1, 512]
    session, model = onnxruntime.InferenceSession("m.onnx"), hf.AutoModel.from_pretrained(name)
    for texts in (["one"], ["a", "longer text, with padding beside it", "b c"]):
        batch = hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
        got = session.run(None, {key: tensor.numpy() for key, tensor in batch.items()})[0]
        torch.testing.assert_close(torch.tensor(got), model(**batch)[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show weights.pt", "weights hold no graph"),
        ("show absent.json", "absent.json"),
        ("show absent.json --train", "Leave out --train"),
        ("show absent.py:Net", "no such file"),
        ("show net.py::Net", "names no file and no model"),
        ("show absent.module:Net", "no module absent"),
        ("show net.py", "net.py:NAME"),
        ("show net.py:net", "It has Net"),
        ("show net.py:Net", "it takes (x, mask)"),
        ("show net.py:Net -i 3x5", "net.py:13: RuntimeError"),
        ("show net.py:Net(len('a'))", "plain values"),
        ("show torch.nn:Linear -i 4", "in_features"),
        ("show .", "no config.json"),
        ("show net.py:Net -o g.pdf", ".html, .svg"),
        ("show net.py:Net -o absent/g.html", "no folder absent"),
        ("show net.py:Net --depth -1", "0 or more"),
        ("export net.py:Net -o m.html", ".onnx"),
        ("export net.py:Net -o m.pt2 --dynamic x", "x=batch"),
        ("export net.py:Net -o m.pt2 -i 3x4 --dynamic y=rows", "the arguments are x"),
        ("export net.py:Net -o m.pt2 --opset 18", "only ONNX"),
        ("export net.py:Net -o m.pt2 --static --dynamic x=rows", "contradict"),
        ("run --steps 0 net.py", "the first step is 1"),
        ("run absent.py", "no such file"),
        ("draw", "invalid choice"),
    ],
)
def test_errors_are_short_and_exit_with_two(cli, line, message):
    torch.save({"weight": torch.ones(2)}, "weights.pt")
    status, _, err = cli(line)
    assert status == 2 and message in err and "Traceback" not in err


@pytest.mark.parametrize("is_terminal", [False, True])
def test_hostile_names_stay_text(cli, tmp_path, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("COLUMNS", "400")
    subjects.hostile(tmp_path).save("g.json")
    _, out, _ = cli("show g.json -o g.dot")
    assert subjects.HOSTILE.replace("\x1b", "\\x1b") in out and "\x1b[31m" not in out
    assert ("─" in out) == is_terminal
    assert "\\x1b[2J[bold]" in cli("show", "\x1b[2J[bold].pt")[2]
