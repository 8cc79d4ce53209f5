import pytest
import torch

from graphtap import GraphtapError
from graphtap.cli import inputs

IMAGE = [
    *(
        "1x3x8x8",
        "1X3X8X8",
        "1,3,8,8",
        "1, 3, 8, 8",
        "(1, 3, 8, 8)",
        "[1,3,8,8]",
        "1 3 8 8",
        "1 x 3 x 8 x 8",
        "1*3*8*8",
    ),
    *(" 1x3x8x8\r\n", "'1x3x8x8'", "1,3,8,8,", "torch.Size([1, 3, 8, 8])", "1x3x8x8:f32", "float32[1, 3, 8, 8]"),
    "\N{MULTIPLICATION SIGN}".join("1388"),
    "\N{FULLWIDTH COMMA}".join("1388"),
    "\N{NO-BREAK SPACE}".join("1388"),
]
TOKENS = ["(1, 16):int64", "1x16:long", "1x16 int64", "1,16 : torch.int64", "int64[1, 16]", "i64:1x16", "1x16:INT"]


@pytest.mark.parametrize(
    ("spec", "shape", "dtype"),
    [(spec, (1, 3, 8, 8), torch.float32) for spec in IMAGE]
    + [(spec, (1, 16), torch.int64) for spec in TOKENS]
    + [("5", (5,), torch.float32), ("(5,):bf16", (5,), torch.bfloat16), ("():half", (), torch.float16)],
)
def test_shapes_as_people_type_them(spec, shape, dtype):
    (tensor,), _ = inputs.parse([spec])
    assert (tensor.shape, tensor.dtype) == (shape, dtype)


def test_names():
    args, kwargs = inputs.parse(["2", "mask=1x16:bool", "x = 3", "use_cache=False"], "meta")
    assert len(args) == 1 and list(kwargs) == ["mask", "x", "use_cache"]
    assert kwargs["mask"].dtype is torch.bool and kwargs["mask"].is_meta and kwargs["use_cache"] is False


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("", "no shape"),
        ("mask=", "no shape"),
        ("1xx3", "a size is missing"),
        ("Nx3", "'n' is not a size"),
        ("-1x3", "'-1' is not a size"),
        ("1.5x3", "'1.5' is not a size"),
        ("(1, 3", "is not a size"),
        ("1x1,024", "thousands"),
        ("8,1,024", "thousands"),
        ("1x3:flaot", "'flaot' is neither"),
        ("1x3:nn", "'nn' is neither"),
        ("99999x99999x99", "too many"),
        ("0x9999999999999999999", "too many"),
        ("2x3:qint8", "torch cannot make that"),
        pytest.param("1" + " " * 5000 + "!", "more than 200 characters", id="long"),
    ],
)
def test_what_cannot_be_read_says_why(spec, cause):
    with pytest.raises(GraphtapError, match=cause):
        inputs.parse([spec])
