"""The `graphtap` command.

It exits with 0; with 1 if a comparison found a difference; with 2 on an error.
"""

import os
import sys
import traceback
from collections.abc import Sequence

from graphtap.cli import parser
from graphtap.cli.output import Output
from graphtap.errors import GraphtapError
from graphtap.frames.watch import Origin, origin

_ERROR, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    options = parser.parse(sys.argv[1:] if argv is None else argv)
    output = Output(as_json=options.json)
    try:
        with output.guarding_json():
            return int(options.command(options, output))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Otherwise Python complains when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        if options.traceback:
            traceback.print_exc()
        output.error(str(error) if isinstance(error, GraphtapError) else _describe(error))
        return _ERROR


def _describe(error: Exception) -> str:
    """An error that the user's model raised, at the last line of theirs."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if origin(frame.filename) is Origin.USER
    ]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    return f"{place}{type(error).__name__}: {error}\nAdd --traceback to see the whole of it."
