"""What MODEL stands for on a command line."""

import inspect
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

import graphtap
from graphtap.api import Graph
from graphtap.cli import hub, inputs, references
from graphtap.errors import GraphtapError
from graphtap.graph import Node, Scope, ir, outward
from graphtap.graph.signatures import as_arguments, name_arguments
from graphtap.graph.trees import named_leaves
from graphtap.saving import suffixes

G = TypeVar("G", bound=ir.Graph)

_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".pkl", ".npz", ".tar", ".gguf")
_PRODUCTS = suffixes("export", "viewer")


@dataclass
class Model:
    program: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    is_training: bool
    method: str | None = None  # that is called in the program's place

    def entry_of(self, program: Callable[..., object]) -> Callable[..., object]:
        """What to call, of the program or of its compiled form."""
        return getattr(program, self.method) if self.method else program

    def generating(self, tokens: int, place: str) -> "Model":
        """The same model and prompt, for a `generate()` that always makes that many tokens."""
        if not hasattr(self.program, "generate"):
            cause = "this model has no generate() method"
            raise GraphtapError(cause, place=place, remedy="Leave out --generate.")
        kwargs = {"max_new_tokens": tokens} | self.kwargs
        if hub.is_from_hub(self.program):
            kwargs.pop("decoder_input_ids", None)
            kwargs = {"min_new_tokens": tokens, "do_sample": False} | kwargs
        return replace(self, kwargs=kwargs, method="generate")

    def input_types(self) -> dict[str, str]:
        """Such as {"x": "float32[1, 8]"}."""
        arguments = name_arguments(self.entry_of(self.program), self.args, self.kwargs)
        return {
            path: f"{_short(tensor.dtype)}{list(tensor.shape)}"
            for path, tensor in named_leaves(arguments, torch.Tensor)
        }

    def weight_dtypes(self) -> list[str]:
        weights = self.program.parameters() if isinstance(self.program, nn.Module) else ()
        return sorted({_short(weight.dtype) for weight in weights})

    def grad_mode(self) -> AbstractContextManager[object]:
        """A module is looked at as it runs for inference.

        A function may well be a training step.
        """
        return (
            torch.no_grad()
            if isinstance(self.program, nn.Module) and not self.is_training
            else nullcontext()
        )

    def capture(self, **options: Any) -> Graph:
        with self.grad_mode():
            return forget_launcher(
                graphtap.capture(self.program, self.args, self.kwargs, **options)
            )


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def forget_launcher(graph: G) -> G:
    """In a model of torch's modules alone, the nearest line outside torch is what started us."""
    launcher = getattr(sys.modules["__main__"], "__file__", None)
    for node in graph.nodes:
        holders: list[Node | Scope] = [node, *node.walk(), *outward(node.scope)]
        for holder in holders:
            if holder.source and holder.source.file == launcher:
                holder.source = None
    return graph


def is_saved_graph(text: str) -> bool:
    path = Path(text).expanduser()
    return path.suffix.lower() == ".json" and path.name != "config.json"


def refuse_unused_flags(options: Namespace, *texts: str) -> None:
    """These say how to run a model, so at least one MODEL has to be code."""
    known = ("input", "train", "meta", "dynamic", "static")
    flags = [flag for flag in known if getattr(options, flag, None)]
    if flags and all(map(is_saved_graph, texts)):
        raise GraphtapError(
            "a saved graph is not run again", place=texts[0], remedy=f"Leave out --{flags[0]}."
        )


def graph_of(text: str, options: Namespace, **capturing: object) -> Graph:
    return graphtap.load(text) if is_saved_graph(text) else load(text, options).capture(**capturing)


def graph_to_export(text: str, options: Namespace, dynamic: dict[str, list[str | None]]) -> Graph:
    """A Hugging Face model has its batch and length open, unless the options say otherwise."""
    if is_saved_graph(text):
        return graphtap.load(text)
    model = load(text, options, is_to_ship=True)
    if hub.is_from_hub(model.program) and not options.static:
        arguments = name_arguments(model.program, model.args, model.kwargs)
        dynamic = dynamic | {
            name: names
            for name, names in hub.open_dimensions(arguments).items()
            if not any(fnmatchcase(name, pattern) for pattern in dynamic)
        }
    return model.capture(dynamic=dynamic or None)


def load(text: str, options: Namespace, is_to_ship: bool = False) -> Model:
    """Everything is seeded, so that two commands see the same weights and inputs."""
    device = "meta" if options.meta else "cpu"
    torch.manual_seed(0)
    args, kwargs = inputs.parse(options.input, device)
    program, own = _find(text, options.meta)
    args, kwargs = inputs.settle(
        program.forward if isinstance(program, nn.Module) else program, args, kwargs
    )
    if not (args or kwargs) and own is not None:
        args, kwargs = ((), own) if isinstance(own, dict) else (as_arguments(program, own), {})
    elif hub.is_from_hub(program):
        given = dict(zip(inspect.signature(program.forward).parameters, args)) | kwargs
        inferred = hub.infer_inputs(program, set(given), device)
        if is_to_ship:
            inferred = hub.inputs_to_ship(program, inferred, given, is_static=options.static)
        kwargs = inferred | kwargs
    if isinstance(program, nn.Module):
        program.train(options.train)
    references.check_arguments(text, program, args, kwargs)
    return Model(program, args, kwargs, options.train)


def _find(text: str, is_meta: bool) -> tuple[Any, Any]:
    """The program, and the inputs that came with it, if any."""
    path = Path(text).expanduser()
    if (reference := references.PATTERN.fullmatch(text)) and not os.path.exists(path):
        return references.load(reference, is_meta)
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.is_dir() and (path / "config.json").is_file():
        return hub.load(str(path), is_meta), None
    name = text.removeprefix("https://huggingface.co/").strip("/")
    _refuse_other_files(text, path)
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        raise GraphtapError("this names no file and no model", place=text, remedy=hub.KINDS)
    return hub.load(name, is_meta), None


def _refuse_other_files(text: str, path: Path) -> None:
    suffix = path.suffix.lower()
    looks_like_file = suffix in (*_WEIGHTS, *_PRODUCTS, ".py", ".json") or text.startswith(
        (".", "/", "~")
    )
    if not os.path.exists(path):
        if looks_like_file:
            raise GraphtapError("there is no such file", place=text, remedy=hub.KINDS)
        return
    cause, remedy = "this is not a model", hub.KINDS
    if suffix in _WEIGHTS:
        cause = (
            "weights hold no graph: a state_dict is named tensors, and what "
            "is done with them is in the model's code"
        )
        remedy = "Name that code, as in: graphtap show model.py:Net --input 1x3x224x224"
    elif suffix == ".py":
        cause = "name the model in this file"
        remedy = f"Write {text}:NAME, or record the whole script with: graphtap run {text}"
    elif suffix == ".json":
        cause, remedy = (
            "this command runs the program, which a saved graph does not hold",
            "Name the model's code.",
        )
    elif path.is_dir():
        cause = "this folder has no config.json"
    raise GraphtapError(cause, place=text, remedy=remedy)
