"""Returning freed memory to the system may fail quietly, but must not hide a signal's exception."""

import ctypes
import signal

import pytest

from graphtap.runtime.memory import release_free_heap


def test_a_c_library_without_malloc_trim_is_tolerated(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: object())
    release_free_heap()


def test_a_timeout_reaches_the_caller(monkeypatch):
    def expire(*_):
        raise TimeoutError

    monkeypatch.setattr(ctypes, "CDLL", lambda name: signal.raise_signal(signal.SIGVTALRM))
    before = signal.signal(signal.SIGVTALRM, expire)
    try:
        with pytest.raises(TimeoutError):
            release_free_heap()
    finally:
        signal.signal(signal.SIGVTALRM, before)
