"""Runs the model in this folder, and needs only numpy.

    import model
    results = model.run(*arrays)

As a program, it reads the inputs from an .npz file, by their names, and writes the outputs to one:

    python model.py inputs.npz outputs.npz
"""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np


def _load(library: Path) -> ctypes.CDLL:
    """For a path that it has seen, dlopen gives the old library even if the file is new.

    So each file gets a path of its own, which spells its inode in steps that lead nowhere.
    """
    steps = "".join("./" if bit == "1" else "/" for bit in f"{library.stat().st_ino:b}")
    return ctypes.CDLL(f"{library.parent}/{steps}{library.name}")


_FOLDER = Path(__file__).resolve().parent
_INTERFACE = json.loads((_FOLDER / "model.json").read_bytes())
_LIBRARY = _load(_FOLDER / _INTERFACE["library"])

INPUTS: list[str] = [tensor["name"] for tensor in _INTERFACE["inputs"]]
OUTPUTS: list[str] = [tensor["name"] for tensor in _INTERFACE["outputs"]]


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_LIBRARY, f"{_INTERFACE['name']}_{name}")
    function.restype, function.argtypes = result, arguments
    return function


_open = _function("open", ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
_run = _function("run", ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
_free_outputs = _function("free_outputs", None, ctypes.c_void_p)
_set_threads = _function("set_threads", None, ctypes.c_void_p, ctypes.c_int)
_error = _function("error", ctypes.c_char_p)
_instruction_set = _function("instruction_set", ctypes.c_char_p)


class _Slot:
    """An input or an output. numpy has no bfloat16, so float32 stands in for that."""

    def __init__(self, name: str, dtype: str, shape: list[int | str]) -> None:
        self.name, self.shape, self.rank = name, shape, len(shape)
        self.is_bfloat16 = dtype == "bfloat16"
        self.dtype = np.dtype("float32" if self.is_bfloat16 else dtype)
        self.stored = "<u2" if self.is_bfloat16 else self.dtype.str

    def array(self, given: Any) -> Any:
        array = np.asarray(given)
        if array.ndim != self.rank:
            raise ValueError(f"{self.name} has shape {list(array.shape)}, not {self.shape}")
        if array.dtype != self.dtype:
            array = self._converted(array)
        if self.is_bfloat16:  # to the nearest, ties to even
            bits = array.view(np.uint32)
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            array = np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)
        return array if array.flags.carray else np.array(array, order="C")

    def _converted(self, array: Any) -> Any:
        if array.dtype.kind in "biuf":
            with np.errstate(invalid="ignore"):
                converted = array.astype(self.dtype)
            if self.dtype.kind == "f" or np.array_equal(converted, array):
                return converted
        raise TypeError(f"{self.name} has {array.dtype} values that {self.dtype} cannot hold")


def _slots(side: str) -> list[_Slot]:
    return [_Slot(tensor["name"], tensor["dtype"], tensor["shape"]) for tensor in _INTERFACE[side]]


def _layout(slots: list[_Slot]) -> struct.Struct:
    """Of the C struct, which has a pointer and then the sizes for each tensor."""
    return struct.Struct("".join(f"P{slot.rank}q" for slot in slots))


_INPUTS, _OUTPUTS = _slots("inputs"), _slots("outputs")
_INPUT_LAYOUT, _OUTPUT_LAYOUT = _layout(_INPUTS), _layout(_OUTPUTS)


class _Outputs(ctypes.c_char * _OUTPUT_LAYOUT.size):  # type: ignore[misc]
    def __del__(self, free: Any = _free_outputs) -> None:
        free(self)


class _Exposed:
    """Lets numpy use an output's memory, and keeps that alive."""

    __slots__ = ("__array_interface__", "owner")
    __array_interface__: dict[str, Any]
    owner: _Outputs


_model, _lock = ctypes.c_void_p(), threading.Lock()


def _opened() -> ctypes.c_void_p:
    if not _model:
        with _lock:
            weights = os.fsencode(_FOLDER / "weights.safetensors")
            if not _model and _open(weights, ctypes.byref(_model)):
                raise RuntimeError(os.fsdecode(_error()))
    return _model


def set_threads(count: int) -> None:
    """The most that one run uses. 0, as at first, stands for OpenMP's default."""
    _set_threads(_opened(), count)


def instruction_set() -> str:
    return os.fsdecode(_instruction_set())


def run(*arrays: Any, **named: Any) -> list[Any]:
    """Takes the INPUTS, in order or by name, and gives the OUTPUTS. Threads may call it at once."""
    if named or len(arrays) != len(INPUTS):
        if len(arrays) > len(INPUTS) or named.keys() != set(INPUTS[len(arrays) :]):
            given = ", ".join([f"{len(arrays)} by position", *named])
            raise TypeError(f"the model takes {', '.join(INPUTS) or 'nothing'}, but got {given}")
        arrays += tuple(named[name] for name in INPUTS[len(arrays) :])
    inputs = list(map(_Slot.array, _INPUTS, arrays))
    fields: list[int] = []
    for array in inputs:
        address = ctypes.addressof(ctypes.c_char.from_buffer(array)) if array.size else 0
        fields += (address, *array.shape)
    outputs = _Outputs()
    if _run(_opened(), _INPUT_LAYOUT.pack(*fields), outputs):
        raise RuntimeError(os.fsdecode(_error()))

    words, results, start = _OUTPUT_LAYOUT.unpack(outputs), [], 0
    for slot in _OUTPUTS:
        end = start + 1 + slot.rank
        memory = _Exposed()
        memory.owner = outputs
        memory.__array_interface__ = {
            "version": 3,
            "data": (words[start], False),
            "shape": words[start + 1 : end],
            "typestr": slot.stored,
        }
        result = np.asarray(memory)
        if slot.is_bfloat16:
            result = np.asarray(result.astype(np.uint32) << 16).view(np.float32)
        results.append(result)
        start = end
    return results


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: python model.py inputs.npz outputs.npz")
    try:
        with np.load(sys.argv[1]) as file:
            np.savez(sys.argv[2], **dict(zip(OUTPUTS, run(**file))))
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(str(error))
