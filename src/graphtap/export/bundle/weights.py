"""Writes the tensors that a bundle's kernels read, packed as they read them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 64
WORDS_AT_ONCE = 1 << 18


class WeightsFile(NamedTuple):
    start: int  # of the tensors, after the header
    bytes: int
    checksum: int


class Weights:
    def __init__(self) -> None:
        self._contents: dict[str, NDArray[np.uint8]] = {}
        self._offsets: dict[bytes, int] = {}  # by a hash of the content
        self._end = 0

    def add(self, name: str, tensor: Tensor) -> int:
        """Where its first element is, counted from the first tensor's. Equal tensors share."""
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        memory = tensor.detach().as_strided([reach + 1 if tensor.numel() else 0], [1])
        content = memory.cpu().view(torch.uint8).numpy()
        key = hashlib.sha256(content.data).digest()
        if key not in self._offsets:
            self._offsets[key] = self._end
            self._contents[f"{len(self._contents)}.{name}"] = content
            self._end += _aligned(len(content))
        return self._offsets[key]

    def write(self, path: Path) -> WeightsFile:
        """As safetensors, where each is an array of bytes that begins on a cache line.

        That library cannot align them, or leave gaps.
        """
        entries, start = {}, 0
        for name, content in self._contents.items():
            size = _aligned(len(content))
            entries[name] = {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}
            start += size
        text = json.dumps(entries).encode()
        text = text.ljust(_aligned(8 + len(text)) - 8)
        header = np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)
        checksum = count = 0
        with path.open("wb") as file:
            for content in (header, *self._contents.values()):
                for words in _as_words(content):
                    file.write(words.data)
                    checksum, count = checksum + _checksum(words, count), count + len(words)
        return WeightsFile(len(header), 8 * count, checksum % 2**64)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _as_words(content: NDArray[np.uint8]) -> Iterator[NDArray[np.uint64]]:
    for start in range(0, len(content), 8 * WORDS_AT_ONCE):
        piece = content[start : start + 8 * WORDS_AT_ONCE]
        yield np.pad(piece, (0, -len(piece) % ALIGNMENT)).view(np.uint64)


def _checksum(words: NDArray[np.uint64], first: int) -> int:
    """Their share of what `checksum` in runtime/runtime.cpp computes."""
    odd = np.arange(2 * first + 1, 2 * (first + len(words)), 2, dtype=np.uint64)
    return int(((words ^ words >> np.uint64(32)) * odd).sum())
