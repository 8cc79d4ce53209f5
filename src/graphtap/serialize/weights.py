"""A graph's parameters, constants and example inputs, in a safetensors file."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from graphtap.errors import GraphtapError
from graphtap.graph import Graph, Value
from graphtap.serialize import AGAIN, brief

_WITHOUT = "Save it without weights=True."
_TIED = "graphtap.digest"  # a key in the metadata of weights whose graph file holds their digest
_SPARSEST = 16  # a layout with more gaps than this for each element is not worth its memory


class Weights(NamedTuple):
    """What a graph file says of its weights file."""

    keys: dict[Value, str]
    digest: str | None  # version 1 has none


def write_weights(graph: Graph, path: Path) -> Weights:
    _refuse_shared_writes(graph)
    keys = {
        value: value.name for value, tensor in graph.tensors.items() if isinstance(tensor, Tensor)
    }
    tensors = {key: _plain(graph.tensors[value], key) for value, key in keys.items()}
    try:
        save_file(tensors, path, metadata={_TIED: "sha256"})
    except (SafetensorError, KeyError, ValueError) as error:
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise GraphtapError(
            f"safetensors cannot hold these tensors: {error}", remedy=_WITHOUT
        ) from error
    return Weights(keys, _digest(path))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _refuse_shared_writes(graph: Graph) -> None:
    """Each tensor is saved apart, so a write to one would no longer show in another."""
    owners = Counter(value.root for value in graph.tensors)
    for node in graph.nodes:
        for value in node.writes:
            if owners[value.root] > 1:
                cause = (
                    f"{value.name} is written, and shares its memory with "
                    "another parameter, constant or input"
                )
                raise GraphtapError(cause, place=node.source, remedy=_WITHOUT)


def _plain(tensor: Tensor, name: str) -> Tensor:
    is_odd = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
    if is_odd or tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise GraphtapError(
            f"{name} is not a dense tensor that holds its own data", remedy=_WITHOUT
        )
    dense = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return dense.resolve_conj().resolve_neg().contiguous()


def read_weights(weights: Weights, path: Path) -> dict[Value, object] | None:
    """None if there is no such file."""
    try:
        # First, since safetensors calls any file that it cannot open missing.
        digest = _digest(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise GraphtapError(f"cannot read the weights: {error.strerror}", place=path) from error
    try:
        with safe_open(path, "pt") as file:
            is_tied = weights.digest is not None or _TIED in (file.metadata() or {})
            if is_tied and digest != weights.digest:
                cause = (
                    "these weights belong to another graph or another "
                    "save, or have been changed since"
                )
                raise GraphtapError(cause, place=path, remedy=AGAIN)
            return {
                value: _restored(file.get_tensor(key), value, path)
                for value, key in weights.keys.items()
            }
    except (SafetensorError, OSError, ValueError, TypeError, RuntimeError) as error:
        # torch may refuse their layout.
        cause = f"cannot read the weights: {brief(error)}"
        raise GraphtapError(cause, place=path, remedy=AGAIN) from None


def _restored(tensor: Tensor, value: Value, path: Path) -> Tensor:
    """As it was recorded, since the possible views and the last bits depend on the strides."""
    if (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
        cause = (
            f"{value.name} is {tensor.dtype}{list(tensor.shape)}, not "
            f"{value.dtype}{list(value.shape)}"
        )
        raise GraphtapError(
            brief(cause), place=path, remedy="These weights belong to another graph."
        )
    here = (
        torch.accelerator.current_accelerator(check_available=True)
        if value.device != tensor.device
        else None
    )
    device = (
        value.device if here and value.device and here.type == value.device.type else tensor.device
    )
    strides = value.strides or tensor.stride()
    if (
        sum((size - 1) * stride for size, stride in zip(tensor.shape, strides))
        > _SPARSEST * tensor.numel()
    ):
        strides = tensor.stride()
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    restored = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    restored[distinct] = tensor[distinct]
    is_trained = value.requires_grad and value.node.kind == "parameter"
    return (
        nn.Parameter(restored)
        if is_trained and (tensor.is_floating_point() or tensor.is_complex())
        else restored
    )
