"""The commands, their options and their help."""

import math
from argparse import (
    REMAINDER,
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

import graphtap
from graphtap.cli import bench, commands, script
from graphtap.graph.printer import printable
from graphtap.saving import suffixes

_EXAMPLES = """examples:
  graphtap show model.py:Net --input 1x3x224x224     see a model in the browser
  graphtap show openai-community/gpt2 --meta         the same, with no weights
  graphtap run -o step.html --steps 2 train.py       record one step of a script
  graphtap bench model.py:Net --input 1x3x224x224    is it faster compiled?

The exit status is 0; or 1 if bench or diff finds a difference; or 2 on an error.
`graphtap COMMAND --help` tells more."""

_MODELS = """MODEL is one of:
  file.py:name, package.module:name
      a module; a function to run; or a class or function that makes the model,
      which may return (model, inputs) and take plain values: 'torch.nn:GRU(8, 16)'
  a Hugging Face name or folder
      its inputs are inferred"""
_SAVED = "\n  graph.json\n      a saved graph"


_Option = tuple[str, dict[str, object]]  # its flags, and what argparse is told of it


def _switch(flag: str, text: str) -> _Option:
    return flag, {"action": "store_true", "help": text}


def _number(flag: str, least: float, default: float | None, text: str) -> _Option:
    """It has the type of `least`."""

    def number(given: str) -> float:
        if not least <= (value := type(least)(given)) < math.inf:
            raise ArgumentTypeError(f"must be {least:g} or more")
        return value

    return flag, {
        "type": number,
        "default": default,
        "metavar": "N",
        "help": text + (f" ({default})" if default else ""),
    }


def _output(text: str, required: bool = False) -> _Option:
    return "-o --output", {"type": Path, "metavar": "FILE", "required": required, "help": text}


_INPUT = (
    "once for each input: 1x3x224x224, '(1, 16):int64', "
    "mask=1x16:bool, scale=0.5, use_cache=False, x.npy"
)
_DYNAMIC = (
    "once for each input whose sizes vary, with _ for a fixed one: x=batch,_,height,width. "
    "A Hugging Face model's batch and length vary already"
)
_OPTIONS: dict[str, _Option] = {
    "model": ("model", {"metavar": "MODEL", "help": "see below"}),
    "other": (
        "other",
        {
            "metavar": "OTHER",
            "nargs": "?",
            "help": "without it, MODEL in eval against training mode",
        },
    ),
    "script": (
        "script",
        {"metavar": "SCRIPT", "help": "its page is named after it, unless -o is given"},
    ),
    "arguments": (
        "arguments",
        {"metavar": "ARGS", "nargs": REMAINDER, "help": "all that follows is the script's"},
    ),
    "input": (
        "-i --input",
        {"metavar": "SHAPE", "action": "append", "default": [], "help": _INPUT},
    ),
    "steps": (
        "--steps",
        {
            "metavar": "N[-M]",
            "type": script.steps,
            "help": "keep only these optimizer steps, from 1",
        },
    ),
    "file": _output(f"write it as one of {' '.join(suffixes('viewer', 'serialize'))}"),
    "page": _output("also write a .html page, coloured by the result"),
    "dynamic": (
        "--dynamic",
        {"metavar": "INPUT=NAMES", "action": "append", "default": [], "help": _DYNAMIC},
    ),
    "static": _switch("--static", "fix every size, even those of a Hugging Face model"),
    "opset": _number("--opset", 1, None, "ONNX's opset version"),
    "export": _output(f"one of {' '.join(suffixes('export'))}", required=True),
    "train": _switch(
        "--train", "training mode, with gradients; a module is otherwise in eval mode"
    ),
    "meta": _switch("--meta", "build it on the meta device, with no weights or memory"),
    "values": _switch("--values", "keep statistics of each tensor, and look for the first NaN"),
    "freeze": _switch(
        "--freeze", "promise that the weights stay as they are, so that they can be packed"
    ),
    "profile": _switch(
        "--profile", "also time each step of the plan, against the limits of this machine"
    ),
    "compile": _switch("--compile", "speed the script up, and record no graph"),
    "json": _switch("--json", "print one JSON object"),
    "traceback": _switch("--traceback", "on an error, print the whole traceback"),
    "depth": _number("--depth", 0, None, "open N levels of groups, not just what fits a screen"),
    "runs": _number("--runs", 1, 10, "timed runs"),
    "top": _number("--top", 1, 12, "rows in each table"),
    "rtol": _number(
        "--rtol", 0.0, 1e-5, "how far values may differ, as a fraction of a tensor's scale"
    ),
    "threads": _number("--threads", 1, None, "threads for both, if not torch's default"),
    "seconds": _number("--seconds", 0.0, 3, "time to spend timing"),
    "generate": _number("--generate", 1, None, "call generate() for N new tokens, not the model"),
    "calls": _number("--calls", 1, 5, "calls to make before the report"),
}

# The function, what it does, its options, and examples.
_COMMANDS: dict[str, tuple[Callable[..., int], str, str, list[str]]] = {
    "show": (
        commands.show,
        "print a model's outline, and open or write its picture",
        "model input file depth meta train values json",
        [
            "model.py:Net --input 1x3x224x224",
            "openai-community/gpt2 --meta -o gpt2.svg",
            "step.json -o step.html",
        ],
    ),
    "run": (
        script.run,
        "record or speed up an unchanged script, keeping its output and exit status",
        "file steps values compile script arguments",
        ["train.py --epochs 1", "--compile train.py", "-o step.html --steps 2-3 --values train.py"],
    ),
    "profile": (
        commands.profile,
        "time, FLOPs and memory by module and by node",
        "model input page runs top meta train json",
        ["model.py:Net --input 8x3x224x224 -o profile.html", "openai-community/gpt2 --meta"],
    ),
    "diff": (
        commands.diff,
        "find where two graphs first part",
        "model other input page rtol meta train json",
        [
            "good.json bad.json",
            "old.py:Net new.py:Net --input 1x8 -o diff.html",
            "model.py:Net --input 2x8",
        ],
    ),
    "bench": (
        bench.bench,
        "time eager PyTorch beside graphtap.compile, and compare their results",
        "model input freeze generate threads seconds profile top train json",
        ["model.py:Net --input 1x3x224x224", "distilbert/distilgpt2 --freeze --generate 32"],
    ),
    "explain": (
        bench.explain,
        "say what graphtap.compile replays, what stays in Python, and why",
        "model input page freeze generate calls train json",
        ["model.py:Net --input 1x3x224x224 -o explain.html"],
    ),
    "export": (
        commands.export,
        "write ONNX, Core ML, .pt2 or a C library, checked against the model",
        "model input export dynamic static opset json",
        [
            "model.py:Net --input 2x3x224x224 --dynamic x=batch -o net.onnx",
            "microsoft/resnet-50 -o resnet.mlpackage",
        ],
    ),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nSee {self.prog} --help.\n")


def parse(argv: Sequence[str]) -> Namespace:
    style: dict[str, Any] = {"formatter_class": RawDescriptionHelpFormatter, "allow_abbrev": False}
    summary = (
        "Capture the graph of a PyTorch program by running it; see it, run it faster, or export it."
    )
    parser = _Parser("graphtap", description=summary, epilog=_EXAMPLES, **style)
    parser.add_argument("--version", action="version", version=f"graphtap {graphtap.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (command, purpose, options, examples) in _COMMANDS.items():
        epilog = "examples:" + "".join(f"\n  graphtap {name} {example}" for example in examples)
        if options.startswith("model"):
            models = _MODELS + _SAVED if name in ("show", "diff", "export") else _MODELS
            epilog = f"{models}\n\n{epilog}"
        description = f"{purpose[0].upper()}{purpose[1:]}."
        subparser = subparsers.add_parser(
            name, help=purpose, description=description, epilog=epilog, **style
        )
        subparser.set_defaults(command=command, json=False, meta=False, train=False)
        for option in (*options.split(), "traceback"):
            flags, settings = _OPTIONS[option]
            subparser.add_argument(*flags.split(), **cast(dict[str, Any], settings))
    return parser.parse_args(argv or ["--help"])
