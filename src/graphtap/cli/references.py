"""Models that are named by their code: `file.py:name` or `package.module:name`."""

import ast
import importlib
import importlib.util
import inspect
import os
import re
import sys
from contextlib import nullcontext
from difflib import get_close_matches
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from graphtap.errors import GraphtapError

PATTERN = re.compile(
    r"(?P<where>.+?\.(?i:py)|[^\W\d][\w.]*):(?P<name>[^\W\d][\w.]*)(?P<call>\(.*\))?", re.DOTALL
)


def load(reference: re.Match[str], is_meta: bool) -> tuple[object, object]:
    """The program, and the inputs that came with it, if any."""
    where, text = reference["where"], reference[0]
    sys.path.insert(0, os.getcwd())  # as `python -m graphtap` has it
    module = _import_file(where) if where.lower().endswith(".py") else _import_module(where)
    with torch.device("meta") if is_meta else nullcontext():
        program, own = _build(_look_up(module, reference["name"], text), reference["call"], text)
    return program.to("meta") if is_meta and isinstance(program, nn.Module) else program, own


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        remedy = f"Install it, or name a file, as in {name.replace('.', '/')}.py:NAME."
        raise GraphtapError(f"there is no module {error.name}", place=name, remedy=remedy) from None


def _import_file(where: str) -> ModuleType:
    path = Path(where).expanduser().resolve()
    if not path.is_file():
        raise GraphtapError("there is no such file", place=where)
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    argv, sys.argv = sys.argv, [where]  # it may parse its arguments as it loads
    try:
        loader.exec_module(module)
    except SyntaxError as error:
        place = f"{error.filename}:{error.lineno}" if error.filename else where
        raise GraphtapError(f"SyntaxError: {error.msg}", place=place) from error
    except ImportError as error:
        if "no known parent package" not in str(error):
            raise
        remedy = f"Name it with its package, as in {path.parent.name}.{path.stem}:NAME."
        raise GraphtapError("it has relative imports", place=where, remedy=remedy) from error
    finally:
        sys.argv = argv
    return module


def _look_up(thing: object, path: str, text: str) -> object:
    for name in path.split("."):
        if not hasattr(thing, name):
            known = [
                key
                for key, item in vars(thing).items()
                if callable(item) and not key.startswith("_")
            ]
            remedy = (
                f"It has {', '.join(get_close_matches(name, known, n=5, cutoff=0))}."
                if known
                else ""
            )
            raise GraphtapError(f"nothing there is named {name}", place=text, remedy=remedy)
        thing = getattr(thing, name)
    return thing


def _build(thing: Any, call: str | None, text: str) -> tuple[object, object]:
    """A class, or a function of no arguments, makes the model. It may return (model, inputs)."""
    made = thing
    if call:
        args, kwargs = _literal_arguments(call, text)
        made = thing(*args, **kwargs)
    elif isinstance(thing, type):
        if not _accepts(thing, (), {}):
            remedy = (
                f"Give them, as in '{text}(64, depth=2)', or name a function that builds the model."
            )
            raise GraphtapError(
                f"its constructor takes arguments: {_signature(thing)}", place=text, remedy=remedy
            )
        made = thing()
    elif inspect.isfunction(thing) and _accepts(thing, (), {}):
        made = thing()
    program, own = (
        made if type(made) is tuple and len(made) == 2 and callable(made[0]) else (made, None)
    )
    if callable(program):
        return program, own
    if callable(thing) and not call:
        return thing, None
    raise GraphtapError(
        f"this is a {type(made).__name__}", place=text, remedy="Name a module or a function."
    )


def _literal_arguments(call: str, text: str) -> tuple[list[object], dict[str, object]]:
    try:
        tree: Any = ast.parse(f"f{call}", mode="eval").body
        return list(map(ast.literal_eval, tree.args)), {
            k.arg: ast.literal_eval(k.value) for k in tree.keywords
        }
    except (SyntaxError, ValueError, AttributeError):
        remedy = "For anything else, name a function that builds the model."
        raise GraphtapError(
            "its arguments must be plain values, like 64 or 'gelu'", place=text, remedy=remedy
        ) from None


def _accepts(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # it is compiled, and keeps no signature
        pass
    return True


def _signature(function: Any) -> str:
    return f"({', '.join(inspect.signature(function).parameters)})"


def check_arguments(
    text: str, program: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> None:
    function = program.forward if isinstance(program, nn.Module) else program
    if not _accepts(function, args, kwargs):
        given = (
            ", ".join(([f"{len(args)} by position"] if args else []) + list(kwargs)) or "nothing"
        )
        remedy = "Give each input's shape, as in --input 1x3x224x224 --input mask=1x16:bool."
        raise GraphtapError(
            f"it takes {_signature(function)}, and was given {given}", place=text, remedy=remedy
        )
