"""Example inputs from the way people type shapes."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import torch

from graphtap.errors import GraphtapError

MOST_ELEMENTS = 1 << 31  # of one input, unless it is on the meta device
_LONGEST = 200  # characters

_REMEDY = "Write it like 1x3x224x224, 1x16:int64 or mask=1x16:bool."
_WORDS = {"true": True, "false": False, "none": None}
_DTYPE_PREFIXES = {"fp": "float", "f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}
_OTHER_DTYPES = {"byte": "uint8", "boolean": "bool", "integer": "int64", "int": "int64"}  # an index is what is meant
_FORMS = (
    r"(?P<shape>.*?)\s*[:;@ ]\s*(?:dtype\s*=\s*)?(?P<dtype>[a-wyz][\w.]*)",  # 1x16:int64
    r"(?P<dtype>[a-z][\w.]*)\s*:?\s*(?P<shape>[(\[].*|(?<=[: ])\d.*)",  # int64[1, 16], as graphs print it
    r"(?P<shape>.*)(?P<dtype>)",
)


def parse(specs: Sequence[str], device: str = "cpu") -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and named arguments. Floats are normal, integers are 0 or 1, and masks are all True."""
    args, kwargs = [], {}
    for spec in specs:
        place = f"--input {spec!r:.{_LONGEST}}"
        text = unicodedata.normalize("NFKC", spec).replace("\N{BOM}", "").strip().strip("\"'“”")
        if len(text) > _LONGEST:
            raise GraphtapError(f"that is more than {_LONGEST} characters", place=place, remedy=_REMEDY)
        name, text = re.fullmatch(r"(?:([^\W\d]\w*)\s*=)?\s*(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
        if name in kwargs:
            raise GraphtapError(f"{name} is given twice", place=place)
        try:
            value = _WORDS[text.lower()] if text.lower() in _WORDS else _tensor(text.lower(), device)
        except ValueError as error:
            raise GraphtapError(str(error), place=place, remedy=_REMEDY) from None
        if name:
            kwargs[name] = value
        else:
            args.append(value)
    return tuple(args), kwargs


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
            raise ValueError(f"{size!r:.40} is not a size, which is a whole number" if size else "a size is missing")
        if len(size) > 1 and size.startswith("0"):
            raise ValueError(f"{size!r} is not a size. Leave out the comma that marks thousands")
    return tuple(map(int, sizes))


def _dtype(text: str) -> torch.dtype:
    name = re.sub(r"^(torch|np|numpy)\.", "", text)
    if short := re.fullmatch(rf"({'|'.join(_DTYPE_PREFIXES)})(\d+)", name):
        name = _DTYPE_PREFIXES[short[1]] + short[2]
    dtype = vars(torch).get(_OTHER_DTYPES.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{text!r:.40} is neither a size nor a dtype such as float32, bfloat16, int64 or bool")
    return dtype
