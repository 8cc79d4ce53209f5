"""The background process. It compiles jobs in turn, and ends when idle or when its parent does."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import time
from typing import Any

import torch

from graphtap.backends.cpu import toolchain
from graphtap.backends.plan_cache import disk, environment, portable
from graphtap.backends.plan_cache.jobs import Job, read_job
from graphtap.backends.plan_cache.mailbox import Mailbox

IDLE_SECONDS = 15.0


def main(requests: Mailbox, replies: Mailbox) -> None:
    # An exception, so that a running C++ compiler is stopped and its files are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    toolchain.leave_processors_free()
    try:
        _serve(requests, replies)
    finally:
        os._exit(0)


def _end_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written to it
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(requests: Mailbox, replies: Mailbox) -> None:
    last_busy = time.monotonic()
    waiting: list[dict[str, Any]] = []
    while time.monotonic() - last_busy < IDLE_SECONDS:
        while waiting := waiting + requests.receive():
            # The longest is likely to be a layer, which gains the most.
            waiting.remove(request := max(waiting, key=lambda each: len(each["job"])))
            start = time.monotonic()
            answer = _answer(request)
            replies.send(number=request["number"], seconds=time.monotonic() - start, **answer)
            gc.collect()  # it is off otherwise, as it would take a third of the time
            gc.freeze()
            last_busy = time.monotonic()
        time.sleep(0.01)
    replies.send(is_idle=True)


def _answer(request: dict[str, Any]) -> dict[str, object]:
    os.environ.clear()
    os.environ.update(request["environment"])
    toolchain.use_spare_folder(request["spare_folder"])
    try:
        job = read_job(request["job"])
        environment.apply_settings(job.settings)
        torch.set_num_threads(job.threads)
        with disk.compiling(request["key"]):
            text = _compiled_elsewhere(request["key"], job)
            if text is None:
                disk.save(request["key"], text := portable.build(job))
    except Exception as error:
        details = {"cause": getattr(error, "cause", str(error))}
        details["place"] = str(getattr(error, "place", None) or "")
        return {"error": type(error).__name__, **details}
    return {"plan": text}


def _compiled_elsewhere(key: str, job: Job) -> str | None:
    for text in disk.load(key):
        plan = portable.PortablePlan(text, is_new=False)
        if plan.threads == job.threads and plan.holds_for(job.examples) and plan.has_kernels():
            return text
    return None
