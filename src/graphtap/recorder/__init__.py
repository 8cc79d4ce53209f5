"""Turns the torch calls of a running program into nodes."""

from graphtap.recorder.recorder import Observer, Recorder
from graphtap.recorder.session import record_call, recording

__all__ = ["Observer", "Recorder", "record_call", "recording"]
