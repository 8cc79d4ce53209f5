"""Runs parts of tests in forked children, so that a hang, a crash or a stray signal fails only that
test.
"""

import multiprocessing
import signal
import traceback

import fallbacks
import torch

PATIENCE = 300  # seconds, after which a test counts as hung


class Child:
    def __init__(self, function, *args):
        context = multiprocessing.get_context("fork")
        self._results, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_report, args=(sender, function, args))
        self.process.start()
        sender.close()

    def result(self, patience=PATIENCE):
        try:
            assert self._results.poll(patience), "the child hangs"
            failure, result = self._results.recv()
        finally:
            self.process.kill()
            self.process.join()
        assert failure is None, failure
        return result


def _report(sender, function, args):
    torch.set_num_threads(1)  # as torch asks of every forked child
    # A job in the background inherits none.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with fallbacks.forbidden():
            result = function(*args)
        sender.send((None, result))
    except BaseException:
        sender.send((traceback.format_exc(), None))
