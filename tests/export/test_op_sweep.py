"""Each op of torch's OpInfo database, exported from its own samples and run on hard values."""

import random
from pathlib import Path

import pytest
from export.op_samples import NO_SAMPLE, differences, op_infos

from graphtap.export import rewrites

OPS = op_infos()
SUFFIXES = [".pt2", ".onnx", ".mlpackage"]
NOT_FINITE = {"infinities", "masked", "NaN"}
# Where ONNX or Core ML still differs: the start of the op's name, and the kinds of values.
DIFFERENT = {
    # 0 * inf is NaN, and only one side multiplies by a weight or a padding of 0.
    **dict.fromkeys(["nn.functional.conv1d", "linspace.tensor_overload"], NOT_FINITE),
    **dict.fromkeys(
        [f"nn.functional.interpolate.{mode}linear" for mode in ("", "bi", "tri")], NOT_FINITE
    ),
    **dict.fromkeys(
        ["nn.functional.multi_margin_loss", "nn.functional.multilabel_margin_loss"], NOT_FINITE
    ),
    # Eager overflows too.
    **dict.fromkeys(
        ["nn.functional.group_norm", "nn.functional.layer_norm"], frozenset(["one outlier"])
    ),
    **dict.fromkeys(
        ["native_group_norm", "native_layer_norm", "_softmax_backward_data"],
        frozenset(["one outlier"]),
    ),
    "__rpow__": {"large", "huge"},
    # Core ML has no doubles.
    **dict.fromkeys(["prod", "cumprod"], frozenset(["huge"])),
    "float_power": {"large", "one outlier"},
    "masked.logsumexp": {"large"},
    # Coordinates that no integer can hold.
    **dict.fromkeys(
        ["nn.functional.grid_sample", "grid_sampler_2d"], NOT_FINITE | {"huge", "one outlier"}
    ),
    # Terms that cancel exactly in eager's transform leave rounding errors in another.
    **dict.fromkeys(
        ["stft", "fft.hfft", "fft.irfft"],
        NOT_FINITE | {"constant rows", "large mean", "one outlier"},
    ),
}


def refused_ops():
    lines = Path(__file__).with_name("refused_ops.txt").read_text().splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    return {(name, suffix) for name, *suffixes in rows for suffix in suffixes}


REFUSED = refused_ops()


def cases():
    """CI has two in each format."""
    for seed, suffix in enumerate(SUFFIXES):
        quick = random.Random(seed).sample(
            [name for name in OPS if (name, suffix) not in REFUSED], 2
        )
        for name in OPS:
            yield pytest.param(name, suffix, marks=[] if name in quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "suffix"), list(cases()))
def test_an_op_is_right_on_hard_values(name, suffix, tmp_path):
    found = differences(OPS[name], tmp_path / f"op{suffix}")
    if found == NO_SAMPLE:
        pytest.skip(found)
    if isinstance(found, str):
        assert (name, suffix) in REFUSED, found
        pytest.skip(found)
    excused = [
        kinds for start, kinds in DIFFERENT.items() if name.startswith(start) and suffix != ".pt2"
    ]
    assert {
        kind: example
        for kind, example in found.items()
        if not any(kind in kinds for kinds in excused)
    } == {}


def test_the_sweep_finds_a_formula_that_loses_small_values(tmp_path, monkeypatch):
    monkeypatch.setitem(rewrites.CALLS, OPS["expm1"].op, lambda x: x.exp() - 1)
    assert "tiny" in differences(OPS["expm1"], tmp_path / "op.pt2")
