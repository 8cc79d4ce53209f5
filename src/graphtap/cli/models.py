"""What MODEL stands for on a command line."""

import ast
import importlib
import importlib.util
import inspect
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

import graphtap
from graphtap.api import Graph
from graphtap.cli import hub, inputs
from graphtap.errors import GraphtapError
from graphtap.formats import suffixes
from graphtap.graph import Node, Scope, ir, outward
from graphtap.graph.signatures import as_arguments

G = TypeVar("G", bound=ir.Graph)

_REFERENCE = re.compile(r"(?P<where>.+?\.py|[^\W\d][\w.]*):(?P<name>[^\W\d][\w.]*)(?P<call>\(.*\))?", re.DOTALL)
_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".pkl", ".npz", ".tar", ".gguf")
_PRODUCTS = suffixes("export", "pictures")
_KINDS = "MODEL is a saved graph (.json), file.py:name, package.module:name, or a Hugging Face name or folder."


@dataclass
class Model:
    program: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_training: bool

    def grad_mode(self) -> AbstractContextManager[Any]:
        """A module is looked at as it runs for inference. A function may well be a training step."""
        return torch.no_grad() if isinstance(self.program, nn.Module) and not self.is_training else nullcontext()

    def capture(self, **options: Any) -> Graph:
        with self.grad_mode():
            return forget_launcher(graphtap.capture(self.program, self.args, self.kwargs, **options))


def forget_launcher(graph: G) -> G:
    """In a model made of torch's modules alone, the nearest line that is not torch's is the one that started us."""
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


def graph_of(text: str, options: Namespace, **capturing: Any) -> Graph:
    if not is_saved_graph(text):
        return load(text, options).capture(**capturing)
    if options.input:
        raise GraphtapError("a saved graph has its inputs already", place=text, remedy="Leave out --input.")
    return graphtap.load(text)


def load(text: str, options: Namespace) -> Model:
    """Everything is seeded, so that two commands see the same weights and inputs."""
    device = "meta" if options.meta else "cpu"
    torch.manual_seed(0)
    args, kwargs = inputs.parse(options.input, device)
    program, own = _find(text, options.meta)
    if not (args or kwargs) and own is not None:
        args, kwargs = ((), own) if isinstance(own, dict) else (as_arguments(program, own), {})
    elif hub.is_from_hub(program):
        given = [*list(inspect.signature(program.forward).parameters)[: len(args)], *kwargs]
        kwargs = hub.infer_inputs(program, set(given), device) | kwargs
    if isinstance(program, nn.Module):
        program.train(options.train)
    _check_arguments(text, program, args, kwargs)
    return Model(program, args, kwargs, options.train)


def _find(text: str, is_meta: bool) -> tuple[Any, Any]:
    """The program, and the inputs that came with it, if any."""
    path = Path(text).expanduser()
    if (reference := _REFERENCE.fullmatch(text)) and not os.path.exists(path):
        module = _import(reference["where"])
        with torch.device("meta") if is_meta else nullcontext():
            program, own = _build(_look_up(module, reference["name"], text), reference["call"], text)
        return program.to("meta") if is_meta and isinstance(program, nn.Module) else program, own
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.is_dir() and (path / "config.json").is_file():
        return hub.load(str(path), is_meta), None
    _refuse_other_files(text, path)
    return hub.load(text.removeprefix("https://huggingface.co/").strip("/"), is_meta), None


def _refuse_other_files(text: str, path: Path) -> None:
    suffix = path.suffix.lower()
    looks_like_file = suffix in (*_WEIGHTS, *_PRODUCTS, ".py", ".json") or text.startswith((".", "/", "~"))
    if not os.path.exists(path):
        if looks_like_file:
            raise GraphtapError("there is no such file", place=text, remedy=_KINDS)
        return
    cause, remedy = "this is not a model", _KINDS
    if suffix in _WEIGHTS:
        cause = (
            "weights hold no graph: a state_dict is named tensors, and what is done with them is in the model's code"
        )
        remedy = "Name that code, as in: graphtap show model.py:Net --input 1x3x224x224"
    elif suffix == ".py":
        cause = "name the model in this file"
        remedy = f"Write {text}:NAME, or record the whole script with: graphtap run {text}"
    elif suffix == ".json":
        cause, remedy = "this command runs the program, which a saved graph does not hold", "Name the model's code."
    elif path.is_dir():
        cause = "this folder has no config.json"
    raise GraphtapError(cause, place=text, remedy=remedy)


def _import(where: str) -> ModuleType:
    if not where.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        try:
            return importlib.import_module(where)
        except ModuleNotFoundError as error:
            if not f"{where}.".startswith(f"{error.name}."):
                raise
            raise GraphtapError(f"there is no module {error.name}", place=where, remedy=_KINDS) from None
    path = Path(where).expanduser().resolve()
    if not path.is_file():
        raise GraphtapError("there is no such file", place=where, remedy=_KINDS)
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    argv, sys.argv = sys.argv, [where]  # it may parse its arguments as it loads
    try:
        spec.loader.exec_module(module)
    finally:
        sys.argv = argv
    return module


def _look_up(thing: Any, path: str, text: str) -> Any:
    for name in path.split("."):
        if not hasattr(thing, name):
            known = [key for key, item in vars(thing).items() if callable(item) and not key.startswith("_")]
            remedy = f"It has {', '.join(get_close_matches(name, known, n=5, cutoff=0))}." if known else ""
            raise GraphtapError(f"nothing there is named {name}", place=text, remedy=remedy)
        thing = getattr(thing, name)
    return thing


def _build(thing: Any, call: str | None, text: str) -> tuple[Any, Any]:
    """A class, or a function of no arguments, makes the model. It may return (model, inputs)."""
    made = thing
    if call:
        args, kwargs = _literal_arguments(call, text)
        made = thing(*args, **kwargs)
    elif isinstance(thing, type):
        if not _accepts(thing, (), {}):
            remedy = f"Give them, as in '{text}(64, depth=2)', or name a function that builds the model."
            raise GraphtapError(f"its constructor takes arguments: {_signature(thing)}", place=text, remedy=remedy)
        made = thing()
    elif inspect.isfunction(thing) and _accepts(thing, (), {}):
        made = thing()
    program, own = made if type(made) is tuple and len(made) == 2 and callable(made[0]) else (made, None)
    if callable(program):
        return program, own
    if callable(thing) and not call:
        return thing, None
    raise GraphtapError(f"this is a {type(made).__name__}", place=text, remedy="Name a module or a function.")


def _literal_arguments(call: str, text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        tree: Any = ast.parse(f"f{call}", mode="eval").body
        return list(map(ast.literal_eval, tree.args)), {k.arg: ast.literal_eval(k.value) for k in tree.keywords}
    except (SyntaxError, ValueError, AttributeError):
        remedy = "For anything else, name a function that builds the model."
        raise GraphtapError(
            "its arguments must be plain values, like 64 or 'gelu'", place=text, remedy=remedy
        ) from None


def _accepts(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # it is compiled, and keeps no signature
        pass
    return True


def _signature(function: Any) -> str:
    return f"({', '.join(inspect.signature(function).parameters)})"


def _check_arguments(text: str, program: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    function = program.forward if isinstance(program, nn.Module) else program
    if not _accepts(function, args, kwargs):
        given = ", ".join([f"{len(args)} by position"] * bool(args) + list(kwargs)) or "nothing"
        remedy = "Give each input's shape, as in --input 1x3x224x224 --input mask=1x16:bool."
        raise GraphtapError(f"it takes {_signature(function)}, and was given {given}", place=text, remedy=remedy)
