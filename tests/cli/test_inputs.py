import numpy as np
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
    *(
        " 1x3x8x8\r\n",
        "'1x3x8x8'",
        "1,3,8,8,",
        "torch.Size([1, 3, 8, 8])",
        "1x3x8x8:f32",
        "float32[1, 3, 8, 8]",
    ),
    "\N{MULTIPLICATION SIGN}".join("1388"),
    "\N{FULLWIDTH COMMA}".join("1388"),
    "\N{NO-BREAK SPACE}".join("1388"),
]
TOKENS = [
    "(1, 16):int64",
    "1x16:long",
    "1x16 int64",
    "1,16 : torch.int64",
    "int64[1, 16]",
    "i64:1x16",
    "1x16:INT",
]
TOKENS += ["1x16,int64", "1, 16, int64", "(1, 16),long", "1x16xi64"]


def forward(
    x,
    y=None,
    steps=1,
    *,
    rate: float,
    bias: torch.Tensor,
    size=(1, 1),
    dims: int | list[int] | None = None,
    **options,
):
    pass


def parse(*specs, device="cpu"):
    return inputs.settle(forward, *inputs.parse(specs, device))


@pytest.mark.parametrize(
    ("spec", "shape", "dtype"),
    [(spec, (1, 3, 8, 8), torch.float32) for spec in IMAGE]
    + [(spec, (1, 16), torch.int64) for spec in TOKENS]
    + [
        ("5", (5,), torch.float32),
        ("(5,):bf16", (5,), torch.bfloat16),
        ("():half", (), torch.float16),
    ],
)
def test_shapes_as_people_type_them(spec, shape, dtype):
    (tensor,), _ = parse(spec)
    assert (tensor.shape, tensor.dtype) == (shape, dtype)


def test_names():
    args, kwargs = parse("2", "mask=1x16:bool", "x = 3x1", "use_cache=False", device="meta")
    assert len(args) == 1 and list(kwargs) == ["mask", "x", "use_cache"]
    assert (
        kwargs["mask"].dtype is torch.bool
        and kwargs["mask"].is_meta
        and kwargs["use_cache"] is False
    )


@pytest.mark.parametrize(
    ("spec", "number"),
    [
        ("steps=8", 8),
        ("rate=8", 8),
        ("y=+8", 8),
        ("y=-1", -1),
        ("y=8.0", 8.0),
        ("y=1e-3", 1e-3),
        ("y=-.5", -0.5),
    ],
)
def test_numbers(spec, number):
    (found,) = parse(spec)[1].values()
    assert found == number and type(found) is type(number)


def test_a_whole_number_is_what_its_parameter_takes():
    (x, y, steps), kwargs = parse("2", "3", "4", "bias=5", "scale=6:float32")
    assert (x.shape, y.shape, steps, kwargs["bias"].shape, kwargs["scale"].shape) == (
        (2,),
        (3,),
        4,
        (5,),
        (6,),
    )


def test_whole_numbers_are_a_sequence_if_their_parameter_takes_one():
    assert parse("size=2,8", "dims=[0, 1]")[1] == {"size": (2, 8), "dims": [0, 1]}
    assert parse("size=8", "dims=1")[1] == {"size": (8,), "dims": 1}
    assert parse("y=2,8")[1]["y"].shape == (2, 8)


def test_numpy_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(6, dtype=">i8").reshape(3, 2).T)
    np.save("objects.npy", np.array([{}]))
    (x,), kwargs = parse("x.npy", f"y={tmp_path}/x.npy:f32")
    assert x.tolist() == kwargs["y"].tolist() == [[0, 2, 4], [1, 3, 5]]
    assert (x.dtype, kwargs["y"].dtype) == (torch.int64, torch.float32)
    with pytest.raises(GraphtapError, match="holds no array of numbers"):
        parse("objects.npy")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("scale=8", r"could be a number or a length. Write scale=\+8"),
        ("rate=0,5", "the parameter takes a number"),
        ("99999999999", "too many"),
        ("absent.npy", "No such file"),
        ("cat.png", "read from .npy files"),
        ("mode=max", "'max' is not a shape, a number"),
        ("", "no shape"),
        ("mask=", "no shape"),
        ("1xx3", "a size is missing"),
        ("Nx3", "'n' is not a size"),
        ("1xNx3", "'n' is not a size"),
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
        parse(spec)
