"""Turns the torch calls of a running program into nodes."""

from graphtap.recorder.observer import Observer
from graphtap.recorder.recorder import Recorder
from graphtap.recorder.session import record_call, recording

__all__ = ["Observer", "Recorder", "record_call", "recording"]
