"""Example inputs from the way people type them: shapes, numbers and numpy files."""

import inspect
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from graphtap.errors import GraphtapError

MOST_ELEMENTS = 1 << 31  # of one input, unless it is on the meta device
_LONGEST, _LONGEST_NAME = 200, 100  # characters

_REMEDY = "Write it like 1x3x224x224, 1x16:int64, mask=1x16:bool, scale=0.5 or x.npy."
_WORDS = {"true": True, "false": False, "none": None}
_DTYPE_PREFIXES = {
    "fp": "float",
    "f": "float",
    "bf": "bfloat",
    "i": "int",
    "u": "uint",
    "c": "complex",
}
# An index is what is meant.
_OTHER_DTYPES = {"byte": "uint8", "boolean": "bool", "integer": "int64", "int": "int64"}
_FORMS = (
    # 1x16:int64.
    r"(?P<shape>.*?)\s*(?:[:;@, ]|(?<=\d)x(?!\w*x))\s*(?:dtype\s*=\s*)?(?P<dtype>[a-wyz][\w.]*)",
    # int64[1, 16], as graphs print it.
    r"(?P<dtype>[a-z][\w.]*)\s*:?\s*(?P<shape>[(\[].*|(?<=[: ])\d.*)",
    r"(?P<shape>.*)(?P<dtype>)",
)
_FLOAT = r"[+-]?((\d+\.\d*|\.\d+)(e[+-]?\d+)?|\d+e[+-]?\d+|inf|nan)"
_WHOLE_NUMBER = r"\d[\d_]*"
_WHOLE_NUMBERS = rf"[(\[]?\s*{_WHOLE_NUMBER}(\s*,\s*{_WHOLE_NUMBER})*[\s,]*[)\]]?"
_SUFFIX = r"\.(?:np[yz]|pth?|safetensors|csv|json|txt|png|jpe?g|wav)"
_FILE = rf"(?P<path>.*(?P<suffix>{_SUFFIX}))(?:\s*:\s*(?P<dtype>[\w.]+))?"
_QUOTES = "\"'“”"


class NumbersOrShape(NamedTuple):
    """Whole numbers, such as `8` or `2,8`, until `settle` has seen their parameter."""

    text: str
    device: str
    place: str


def parse(
    specs: Sequence[str], device: str = "cpu"
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Positional and named arguments.

    Floats are normal, integers are 0 or 1, and masks are all True.
    """
    args, kwargs = [], {}
    for spec in specs:
        place = f"--input {spec!r:.{_LONGEST}}"
        text = spec.replace("\N{BOM}", "").strip().strip(_QUOTES)
        name, text = re.fullmatch(
            r"(?:([^\W\d]\w*)\s*[=\N{FULLWIDTH EQUALS SIGN}])?\s*(.*)", text, re.DOTALL
        ).groups()  # type: ignore[union-attr]
        name = name and unicodedata.normalize("NFKC", name)  # as Python reads names
        if name and not (name.isidentifier() and len(name) <= _LONGEST_NAME):
            raise GraphtapError(
                f"{name!r:.40} is not a parameter's name", place=place, remedy=_REMEDY
            )
        if name in kwargs:
            raise GraphtapError(f"{name} is given twice", place=place)
        with _reporting(place):
            value = _value(text.strip(_QUOTES), device, place)
        if name:
            kwargs[name] = value
        else:
            args.append(value)
    return tuple(args), kwargs


def parse_dimensions(spec: str) -> tuple[str, list[str | None]]:
    """`x=batch,_,width` as an entry of `dynamic=`."""
    path, _, listed = (part.strip() for part in spec.strip().strip(_QUOTES).partition("="))
    names = [name.strip() for name in listed.split(",")]
    if not (path and all(names)):
        raise GraphtapError(
            "that is not an input and the names of its dimensions",
            place=f"--dynamic {spec!r:.{_LONGEST}}",
            remedy="Write it like x=batch, or x=batch,_,height,width with _ for a fixed size.",
        )
    return path, [None if name == "_" else name for name in names]


def settle(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Decides by their parameter's annotation or default whether whole numbers are a shape."""
    try:
        parameters = dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # it is compiled, and keeps no signature
        parameters = {}
    in_order = dict(enumerate(parameters.values()))
    settled = tuple(_settled(value, in_order.get(index), None) for index, value in enumerate(args))
    return settled, {
        name: _settled(value, parameters.get(name), name) for name, value in kwargs.items()
    }


def _settled(value: object, parameter: inspect.Parameter | None, name: str | None) -> object:
    if not isinstance(value, NumbersOrShape):
        return value
    with _reporting(value.place):
        numbers = _shape(value.text)
    takes, given = _takes(parameter), f"{name}=" if name else ""
    is_lone = bool(re.fullmatch(_WHOLE_NUMBER, value.text))
    if is_lone and takes in ({"number"}, {"number", "sequence"}):
        return numbers[0]
    if takes in ({"sequence"}, {"number", "sequence"}):
        return list(numbers) if value.text.startswith("[") else numbers
    if takes == {"number"}:
        remedy = (
            f"Write a number like {given}0.5, or {given}{value.text}:float32 for a random tensor."
        )
        raise GraphtapError(
            "that is a shape, but the parameter takes a number", place=value.place, remedy=remedy
        )
    if is_lone and name and takes != {"tensor"}:
        n = f"{given}{numbers[0]}"
        remedy = (
            f"Write {given}+{numbers[0]} for the int, {n}.0 for the float, "
            f"or {n}:float32 for a random vector."
        )
        raise GraphtapError(
            f"{numbers[0]} could be a number or a length", place=value.place, remedy=remedy
        )
    with _reporting(value.place):
        return _tensor(value.text, value.device)


def _takes(parameter: inspect.Parameter | None) -> set[str]:
    """Which of "tensor", "number" and "sequence" its annotation or its default allows."""
    if parameter is None:
        return set()
    described = f"{parameter.annotation} {type(parameter.default).__name__}"
    outside_sequences = re.sub(r"(?i)\b(tuple|list|sequence)\[.*?\]", "", described)
    found = {
        "tensor": "Tensor" in described,
        "number": re.search(r"\b(int|float|bool)\b", outside_sequences),
        "sequence": re.search(r"(?i)\b(tuple|list|sequence|size)\b", described)
        and "Tensor" not in described,
    }
    return {kind for kind, is_taken in found.items() if is_taken}


@contextmanager
def _reporting(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise GraphtapError(str(error), place=place, remedy=_REMEDY) from None


def _value(text: str, device: str, place: str) -> object:
    if file := re.fullmatch(_FILE, text, re.IGNORECASE | re.DOTALL):
        return _from_file(file, place).to(device)
    if len(text) > _LONGEST:
        raise ValueError(f"that is more than {_LONGEST} characters")
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").lower()
    if text in _WORDS:
        return _WORDS[text]
    if re.fullmatch(_FLOAT, text):
        return float(text)
    if re.fullmatch(r"[+-]\d+", text):
        return int(text)
    if re.fullmatch(_WHOLE_NUMBERS, text):
        return NumbersOrShape(text, device, place)
    if re.fullmatch(r"[^\W\d]+", text):
        raise ValueError(f"{text!r:.40} is not a shape, a number, True, False, None or a .npy file")
    return _tensor(text, device)


def _from_file(file: re.Match[str], place: str) -> torch.Tensor:
    if file["suffix"].lower() != ".npy":
        remedy = "Save the input with numpy.save, or name a function that returns (model, inputs)."
        raise GraphtapError(
            f"inputs are read from .npy files, not {file['suffix']}", place=place, remedy=remedy
        )
    try:
        with open(os.path.expanduser(file["path"]), "rb") as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except OSError as error:
        raise GraphtapError(f"cannot read {file['path']}: {error.strerror}", place=place) from None
    except (ValueError, TypeError, EOFError) as error:
        cause = f"the file holds no array of numbers: {error!s:.200}"
        raise GraphtapError(cause, place=place, remedy="Write it with numpy.save.") from None
    return tensor.to(_dtype(file["dtype"].lower())) if file["dtype"] else tensor


def _tensor(text: str, device: str) -> torch.Tensor:
    text = re.sub(r"(torch\.)?size\((.*)\)", r"\2", text)
    found = next(match for form in _FORMS if (match := re.fullmatch(form, text, re.DOTALL)))
    shape, dtype = _shape(found["shape"]), _dtype(found["dtype"] or "float32")
    if (count := math.prod(filter(None, shape))) > (MOST_ELEMENTS if device != "meta" else 1 << 58):
        raise ValueError(f"that is {count:,} elements, which is too many to make")
    try:
        return _example(shape, dtype, device)
    except RuntimeError as error:
        raise ValueError(f"torch cannot make that: {str(error).splitlines()[0]:.200}") from None


def _example(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    if dtype is torch.bool:
        return torch.ones(shape, dtype=dtype, device=device)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, device=device).to(dtype)
    return torch.randint(2, shape, dtype=torch.uint8, device=device).to(dtype)


def _shape(text: str) -> tuple[int, ...]:
    if not text.strip():
        raise ValueError("there is no shape")
    inside = re.sub(r"^\((.*)\)$|^\[(.*)\]$", r"\1\2", text.strip()).strip().removesuffix(",")
    separator = "\\s*[x\N{MULTIPLICATION SIGN}*,]\\s*|\\s+"
    sizes = re.split(separator, inside.strip()) if inside else []
    if len({mark.strip() == "," for mark in re.findall(separator, inside.strip())}) > 1:
        raise ValueError("a comma among other separators could also mark thousands")
    for size in sizes:
        if not re.fullmatch(r"[0-9](_?[0-9]){0,18}", size):
            raise ValueError(
                f"{size!r:.40} is not a size, which is a whole number"
                if size
                else "a size is missing"
            )
        if len(size) > 1 and size.startswith("0"):
            raise ValueError(f"{size!r} is not a size. Leave out the comma that marks thousands")
    return tuple(map(int, sizes))


def _dtype(text: str) -> torch.dtype:
    name = re.sub(r"^(torch|np|numpy)\.", "", text)
    if short := re.fullmatch(rf"({'|'.join(_DTYPE_PREFIXES)})(\d+)", name):
        name = _DTYPE_PREFIXES[short[1]] + short[2]
    dtype = vars(torch).get(_OTHER_DTYPES.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(
            f"{text!r:.40} is neither a size nor a dtype such as float32, bfloat16, int64 or bool"
        )
    return dtype
