"""The commands, their options and their help."""

import math
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from graphtap.cli import bench, commands, script
from graphtap.graph.printer import printable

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


def _at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise ArgumentTypeError(f"must be {least} or more")
        return value

    return number


# By the name that `_COMMANDS` uses: the flags, and what argparse is told of them.
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "model": ("model", {"metavar": "MODEL"}),
    "other": ("other", {"metavar": "OTHER", "nargs": "?", "help": "without it, MODEL in eval mode against training mode"}),
    "input": (
        "-i --input",
        {
            "action": "append",
            "default": [],
            "metavar": "SHAPE",
            "help": "once for each input: 1x3x224x224, '(1, 16):int64', mask=1x16:bool, use_cache=False",
        },
    ),
    "train": ("--train", {"action": "store_true", "help": "training mode, with gradients; a module is otherwise in eval mode"}),
    "meta": ("--meta", {"action": "store_true", "help": "build it on the meta device, with no weights or memory"}),
    "values": ("--values", {"action": "store_true", "help": "keep statistics of each tensor, and look for the first NaN"}),
    "file": ("-o --output", {"type": Path, "metavar": "FILE", "help": "write a .html, .svg, .png, .dot or .json file"}),
    "page": ("-o --output", {"type": Path, "metavar": "FILE", "help": "also write a .html page coloured by the result"}),
    "export": ("-o --output", {"type": Path, "metavar": "FILE", "required": True, "help": "a .onnx, .pt2 or .mlpackage"}),
    "depth": ("--depth", {"type": _at_least(0), "metavar": "N", "help": "open N levels, not just what fits a screen"}),
    "steps": ("--steps", {"type": script.steps, "metavar": "N[-M]", "help": "keep only these optimizer steps, counted from 1"}),
    "script": ("script", {"metavar": "SCRIPT"}),
    "arguments": ("arguments", {"nargs": REMAINDER, "metavar": "ARGS", "help": "all that follows SCRIPT is the script's"}),
    "runs": ("--runs", {"type": _at_least(1), "default": 10, "metavar": "N", "help": "timed runs (10)"}),
    "top": ("--top", {"type": _at_least(1), "default": 12, "metavar": "N", "help": "rows in each table (12)"}),
    "rtol": ("--rtol", {"type": _at_least(0, float), "default": 1e-5, "help": "of a tensor's scale, for its values (1e-5)"}),
    "freeze": ("--freeze", {"action": "store_true", "help": "promise that the weights stay as they are, so they can be packed"}),
    "threads": ("--threads", {"type": _at_least(1), "metavar": "N", "help": "for both (torch's default)"}),
    "seconds": ("--seconds", {"type": _at_least(0, float), "default": 3, "metavar": "S", "help": "to spend timing (3)"}),
    "calls": ("--calls", {"type": _at_least(1), "default": 5, "metavar": "N", "help": "to make before the report (5)"}),
    "json": ("--json", {"action": "store_true", "help": "print one JSON object"}),
    "traceback": ("--traceback", {"action": "store_true", "help": "on an error, print the whole traceback"}),
}  # fmt: skip

# The function, what it does, its options, and examples.
_COMMANDS: dict[str, tuple[Callable[..., int], str, str, list[str]]] = {
    "show": (
        commands.show,
        "print a model's outline, and open or write its picture",
        "model input file depth meta train values json",
        ["model.py:Net --input 1x3x224x224", "openai-community/gpt2 --meta -o gpt2.svg", "step.json -o step.html"],
    ),
    "run": (
        script.run,
        "record an unchanged script, keeping its output and exit status",
        "file steps values script arguments",
        ["train.py --epochs 1", "-o step.html --steps 2-3 --values train.py"],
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
        ["good.json bad.json", "old.py:Net new.py:Net --input 1x8 -o diff.html", "model.py:Net --input 2x8"],
    ),
    "bench": (
        bench.bench,
        "time eager PyTorch beside graphtap.compile, and compare their results",
        "model input freeze threads seconds train json",
        ["model.py:Net --input 1x3x224x224", "distilbert/distilgpt2 --freeze --threads 1"],
    ),
    "explain": (
        bench.explain,
        "say what graphtap.compile replays, what stays in Python, and why",
        "model input freeze calls train json",
        ["model.py:Net --input 1x3x224x224"],
    ),
    "export": (
        commands.export,
        "write ONNX, Core ML or .pt2, checked against the model",
        "model input export json",
        ["model.py:Net --input 1x3x224x224 -o net.onnx", "microsoft/resnet-50 -o resnet.mlpackage"],
    ),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nSee {self.prog} --help.\n")


def parse(argv: Sequence[str]) -> Namespace:
    style: dict[str, Any] = {"formatter_class": RawDescriptionHelpFormatter, "allow_abbrev": False}
    summary = "Capture the graph of a PyTorch program by running it; see it, run it faster, or export it."
    parser = _Parser("graphtap", description=summary, epilog=_EXAMPLES, **style)
    parser.add_argument("--version", action="version", version=f"graphtap {_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (command, purpose, options, examples) in _COMMANDS.items():
        epilog = "examples:" + "".join(f"\n  graphtap {name} {example}" for example in examples)
        if options.startswith("model"):
            epilog = f"{_MODELS}{_SAVED * (name in ('show', 'diff', 'export'))}\n\n{epilog}"
        description = f"{purpose[0].upper()}{purpose[1:]}."
        subparser = subparsers.add_parser(name, help=purpose, description=description, epilog=epilog, **style)
        subparser.set_defaults(command=command, json=False, meta=False, train=False)
        for option in (*options.split(), "traceback"):
            flags, settings = _OPTIONS[option]
            subparser.add_argument(*flags.split(), **settings)
    return parser.parse_args(argv or ["--help"])


def _version() -> str:
    try:
        return metadata.version("graphtap")
    except metadata.PackageNotFoundError:
        return "(not installed)"
