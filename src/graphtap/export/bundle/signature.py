"""A bundle's inputs and outputs, as its header, its example and its loader spell them."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from graphtap.export.bundle import cpp

# Words that C or C++ keeps for itself, and macros of the headers that a bundle includes.
RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t char32_t
    char8_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq errno linux unix stdin stdout stderr EOF NULL NAN INFINITY
    int8_t int16_t int32_t int64_t uint8_t uint16_t file allow_pickle
""".split()  # and the two keywords of numpy.savez


@dataclass
class Slot:
    name: str  # an identifier
    dtype: torch.dtype
    shape: Sequence[int | str]  # an open size is its name or formula, or "?" if it depends on data
    example_shape: Sequence[int] = ()

    @property
    def c_type(self) -> str:
        return cpp.C_TYPES[self.dtype]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def c_shape(self, owner: str) -> str:
        return f"{owner}.{self.name}.shape" if self.shape else "nullptr"

    def member(self, qualifier: str) -> list[str]:
        sizes = ", ".join(map(str, self.shape))
        shape = f" int64_t shape[{len(self.shape)}];" if self.shape else ""
        return [
            f"/* {self.dtype_name} [{cpp.comment(sizes)}] */",
            f"struct {{ {qualifier}{self.c_type}* data;{shape} }} {self.name};",
        ]


@dataclass
class Signature:
    name: str
    inputs: list[Slot]
    outputs: list[Slot]

    @property
    def library(self) -> str:
        return f"lib{self.name}.so"

    def as_json(self) -> str:
        def described(slots: list[Slot]) -> list[dict[str, object]]:
            return [{"name": x.name, "dtype": x.dtype_name, "shape": x.shape} for x in slots]

        sides = {"inputs": described(self.inputs), "outputs": described(self.outputs)}
        return json.dumps({"name": self.name, "library": self.library, **sides}, indent=2) + "\n"

    def substitutions(self) -> dict[str, str]:
        """For the templates."""
        inputs = [line for slot in self.inputs for line in slot.member("const ")]
        parts = {
            "inputs": inputs or ["char unused;"],
            "outputs": [line for slot in self.outputs for line in slot.member("")],
            "frees": [f"std::free(outputs->{slot.name}.data);" for slot in self.outputs],
            "fill_inputs": [line for i, x in enumerate(self.inputs) for line in _filling(x, i)],
            "free_inputs": [f"free(data{i});" for i in range(len(self.inputs))],
            "print_outputs": cpp.indented(line for x in self.outputs for line in _printing(x)),
        }
        texts = {key: "\n".join(cpp.indented(lines)) for key, lines in parts.items()}
        return texts | {"name": self.name, "NAME": self.name.upper()}


def _filling(slot: Slot, number: int) -> list[str]:
    count, data = math.prod(slot.example_shape), f"data{number}"
    is_bits = slot.c_type == "uint16_t"
    one = hex(int(torch.ones((), dtype=slot.dtype).view(torch.int16))) if is_bits else "1"
    return [
        f"{slot.c_type}* {data} = malloc({count} * sizeof *{data});",
        f"for (int64_t i = 0; {data} && i < {count}; ++i) {data}[i] = {one};",
        f"inputs.{slot.name}.data = {data};",
        *(f"inputs.{slot.name}.shape[{d}] = {n};" for d, n in enumerate(slot.example_shape)),
    ]


def _printing(slot: Slot) -> list[str]:
    formats = ", ".join(["%lld"] * len(slot.shape))
    sizes = [f", (long long)outputs.{slot.name}.shape[{dim}]" for dim in range(len(slot.shape))]
    return [f'printf("{slot.name}: {slot.dtype_name} [{formats}]\\n"{"".join(sizes)});']
