"""`graphtap run`: records or speeds up a script that knows nothing of graphtap."""

import os
import re
import sys
from argparse import ArgumentTypeError, Namespace
from contextlib import ExitStack
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from torch.optim.optimizer import register_optimizer_step_post_hook

import graphtap
from graphtap.analysis import units
from graphtap.api import Graph
from graphtap.cli import commands
from graphtap.cli.output import Output
from graphtap.errors import GraphtapError
from graphtap.replay.explanation import explain_frames
from graphtap.replay.options import Options, is_set
from graphtap.replay.scripts import ScriptFrames


def steps(text: str) -> range:
    """`3`, `3-5`, or `3,4,5`."""
    numbers = [int(number) for number in re.findall(r"\d{1,18}", text)]
    is_range = re.fullmatch(r"\s*\d+\s*((-|\N{EN DASH}|\.\.)\s*\d+\s*)?", text)
    is_list = re.fullmatch(r"\d+(\s*,\s*\d+)*", text) and all(
        n == numbers[0] + i for i, n in enumerate(numbers)
    )
    if not (is_range or is_list) or not 1 <= numbers[0] <= numbers[-1]:
        raise ArgumentTypeError(
            f"{text!r} is not a step or a run of steps. Write 3 or 3-5; the first step is 1"
        )
    return range(numbers[0], numbers[-1] + 1)


class _Window:
    """Starts recording when the step before the wanted ones ends, so others run at full speed."""

    def __init__(self, wanted: range | None, values: bool) -> None:
        self.graph: Graph | None = None
        self.steps = 0
        self._wanted, self._values = wanted, values
        self._recording = ExitStack()
        self._length: int | None = None

    def after_step(self, *_: object) -> None:
        self.steps += 1
        self.adjust()

    def adjust(self) -> None:
        first, last = (self._wanted[0], self._wanted[-1]) if self._wanted else (1, -1)
        if self.steps == first - 1:
            self.graph = self._recording.enter_context(graphtap.record(values=self._values))
        elif self.steps == last and self.graph:
            self._length = len(self.graph.nodes)
        elif self.steps == last + 1:
            # Not sooner, since an optimizer's state gets its names when `step` returns.
            self.close()

    def close(self) -> None:
        self._recording.close()
        if self.graph and self._length is not None:
            del self.graph.nodes[self._length :]


def run(options: Namespace, output: Output) -> int:
    script = Path(options.script)
    if not script.is_file():
        raise GraphtapError(
            "there is no such file",
            place=script,
            remedy="Write: graphtap run [-o FILE] script.py ARGS",
        )
    sys.argv = [options.script, *options.arguments]
    sys.path.insert(0, str(script.resolve().parent))
    return (_replay if options.compile else _record)(script, options, output)


def _replay(script: Path, options: Namespace, output: Output) -> int:
    if options.output or options.steps or options.values:
        remedy = "Leave out --compile, or -o, --steps and --values."
        raise GraphtapError("--compile records no graph", remedy=remedy)
    execute = partial(_execute, os.path.abspath(script))
    if is_set("GRAPHTAP_DISABLE"):
        return execute()
    frames = ScriptFrames(Options(verify=is_set("GRAPHTAP_VERIFY")))
    status = frames.run_script(execute)
    if os.environ.get("RANK", "0") == "0":
        output.note(explain_frames(frames))
    return status


def _record(script: Path, options: Namespace, output: Output) -> int:
    path = _for_this_rank(Path(options.output or f"{script.stem}.html"))
    commands.check_output(path)
    path = path.expanduser().absolute()  # the script may change its folder
    window = _Window(options.steps, options.values)
    with ExitStack() as stack:
        if options.steps:
            stack.enter_context(register_optimizer_step_post_hook(window.after_step))
        stack.callback(window.close)
        window.adjust()
        status = _execute(os.path.abspath(script))
    if window.graph is None or (options.steps and window.steps < options.steps[0]):
        output.error(
            f"wrote nothing: the script took only {units.plural(window.steps, 'optimizer step')}"
        )
        return status or 2
    if not window.graph.nodes:  # an empty graph would only replace a good one
        output.error(
            f"wrote nothing: the script {'failed before it used' if status else 'used no'} tensors"
        )
        return status
    window.graph.name = script.name
    try:
        commands.save(window.graph, path, output)
    except Exception as error:
        output.error(f"could not write {path}: {error}")
        return status or 2
    if options.values:
        commands.report_nan(window.graph, output.note)
    return status


def _for_this_rank(path: Path) -> Path:
    rank = os.environ.get("RANK", "")
    return (
        path.with_suffix(f".rank{rank}{path.suffix}")
        if rank.isdigit() and "WORLD_SIZE" in os.environ
        else path
    )


def _execute(script: str) -> int:
    """Its exit status, after the messages that Python would print."""
    # Runpy would tie sys.argv[0] to __file__.
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", script)
    vars(main).update(__file__=script, __loader__=loader, __cached__=None)
    try:
        exec(compile(loader.get_data(script), script, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != script:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
