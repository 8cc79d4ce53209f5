"""A mistake in a call of the public API gets an error that says what was wrong."""

from pathlib import Path

import pytest
import torch
from torch import nn

import graphtap
from graphtap import GraphtapError

MODEL, X = nn.Linear(2, 2), torch.ones(2)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (
            lambda graph: graph.save("g.json", weight=True),
            TypeError,
            "no option 'weight'. It takes weights",
        ),
        (
            lambda graph: graph.save("g.onnx", precision="float16"),
            TypeError,
            ".onnx has no option 'precision'",
        ),
        (
            lambda graph: graph.save("g.html", profile=True),
            TypeError,
            "what graphtap.profile returned",
        ),
        (lambda graph: graph.save("folder.json"), GraphtapError, "folder.json: this is a folder"),
        (lambda graph: graph.find(kind="ops"), GraphtapError, "no kind 'ops'"),
        (lambda graph: graph.find(phase="back"), GraphtapError, "forward, backward, optimizer"),
        (list, TypeError, "not iterable"),
        (lambda _: graphtap.capture(nn.Linear, X), TypeError, "not the class Linear"),
        (lambda _: graphtap.extract(nn.Linear, "weight"), TypeError, "not the class Linear"),
        (lambda _: graphtap.capture(torch.add, X, X), TypeError, "several arguments as a tuple"),
        (
            lambda _: graphtap.capture(MODEL, X, dynamic={0: ["batch"]}),
            GraphtapError,
            "the arguments are input",
        ),
    ],
)
def test_the_error_names_the_mistake(mistake, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("folder.json").mkdir()
    with pytest.raises(error, match=message):
        mistake(graphtap.capture(MODEL, X))
    assert [path.name for path in tmp_path.iterdir()] == ["folder.json"]
