"""Hands jobs to the background process, and starts one when there is none.

Lowering is seconds of Python. In a thread it would hold the GIL against the program's calls, each
of whose ops has to win it back, and it would switch settings that the whole process shares. This
side has no thread either: callers look for their replies as they pass.
"""

from __future__ import annotations

import atexit
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphtap.backends.cpu import toolchain
from graphtap.backends.plan_cache import disk
from graphtap.backends.plan_cache.mailbox import Mailbox
from graphtap.errors import warn_of_fallback
from graphtap.runtime import cores
from graphtap.runtime.exclusion import exclusively

_POLL_SECONDS = 0.005
_NICENESS = 5
_START = """
import gc, json, os, sys
gc.disable()
os.nice({niceness})
sys.path[:] = json.loads(sys.argv[1])
from graphtap.backends.plan_cache.worker import Mailbox, main
main(Mailbox({requests}), Mailbox({replies}))
"""


@dataclass(eq=False)
class Ticket:
    """A job that has been handed in."""

    request: dict[str, object] | None  # until it is answered
    reply: dict[str, Any] | None = None  # it stays None if the process was lost

    def is_done(self) -> bool:
        if self.request is not None and time.monotonic() >= _state.next_poll:
            with exclusively():
                _poll()
        return self.request is None


class _Process:
    def __init__(self) -> None:
        self.tickets: dict[int, Ticket] = {}
        self._numbers = itertools.count()
        with ExitStack() as files:
            requests, replies, self._log = (
                files.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(3)
            )
            self._requests, self.replies = Mailbox(requests.fileno()), Mailbox(replies.fileno())
            start = _START.format(
                niceness=_NICENESS, requests=requests.fileno(), replies=replies.fileno()
            )
            path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", "-c", start, path],
                stdin=subprocess.PIPE,  # it is closed when this process ends, in whatever way
                stdout=self._log,
                stderr=self._log,
                pass_fds=(requests.fileno(), replies.fileno()),
                env=os.environ | {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"},
                # Ctrl-C is for the program. In a session of its own, Linux would ignore niceness.
                process_group=0,
            )
            assert self.child.stdin
            files.enter_context(self.child.stdin)
            self.files = files.pop_all()

    def send(self, ticket: Ticket) -> None:
        number = next(self._numbers)
        self.tickets[number] = ticket
        self._requests.send(number=number, **ticket.request or {})

    def last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return lines[-1][:300] if lines else f"exit status {self.child.returncode}"

    def stop(self) -> None:
        self.child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(2)
        self.child.kill()
        self.child.wait()
        self.files.close()


@dataclass
class _State:
    process: _Process | None = None
    has_failed: bool = False
    next_poll: float = 0.0


_state = _State()


def is_available() -> bool:
    """Where Python is embedded or frozen, `sys.executable` is the application itself."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not hasattr(sys, "frozen") and not _state.has_failed


def start_early() -> None:
    """With no plans on disk it is sure to be needed. It imports torch while the first call is
    recorded, which takes one core.
    """
    if _state.process is None and is_available() and toolchain.has_compiler() and disk.is_empty():
        with exclusively(), suppress(OSError):  # the first job meets that again, and reports it
            _state.process = _state.process or _Process()


def submit(key: str, job: str) -> Ticket:
    request: dict[str, object] = {
        "key": key,
        "job": job,
        "environment": dict(os.environ),
        "spare_folder": toolchain.spare_folder(),
    }
    with exclusively():
        _poll()
        _send(ticket := Ticket(request))
    return ticket


def _send(ticket: Ticket) -> None:
    try:
        if not _state.has_failed:
            _state.process = _state.process or _Process()
            _state.process.send(ticket)
            cores.is_compiler_busy = _is_busy
            return
    except OSError as error:
        _fail(str(error))
    ticket.request = None


def _is_busy() -> bool:
    if time.monotonic() >= _state.next_poll:
        with exclusively():
            _poll()
    return cores.is_compiler_busy is not None


def _poll() -> None:
    _state.next_poll = time.monotonic() + _POLL_SECONDS
    if (process := _state.process) is None:
        return
    has_ended = process.child.poll() is not None
    for reply in process.replies.receive():
        if "is_idle" in reply:  # it may have missed the latest jobs
            _state.process = cores.is_compiler_busy = None
            process.stop()
            for ticket in process.tickets.values():
                _send(ticket)
            return
        ticket = process.tickets.pop(reply["number"])
        ticket.reply, ticket.request = reply, None
    if not process.tickets:
        cores.is_compiler_busy = None
    if has_ended:
        _fail(process.last_words())


def _fail(cause: str) -> None:
    _state.has_failed = True
    stop()
    warn_of_fallback(
        f"graphtap's background compiler stopped ({cause}), so calls will wait for their plans"
    )


def _abandon_process() -> _Process | None:
    process, _state.process = _state.process, None
    cores.is_compiler_busy = None
    for ticket in process.tickets.values() if process else ():
        ticket.request = None
    return process


@atexit.register
def stop() -> None:
    if process := _abandon_process():
        process.stop()


def _after_fork() -> None:
    """The process is the parent's. This child starts one of its own if it needs one."""
    if process := _abandon_process():
        process.child.returncode = 0  # or it would be waited for
        process.files.close()


os.register_at_fork(after_in_child=_after_fork)
