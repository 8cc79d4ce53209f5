"""Watches a program's Python: what it reads becomes guards, and what it writes becomes effects."""

from graphtap.monitor.session import Observation, observe
from graphtap.monitor.state.hints import Hints
from graphtap.monitor.state.steps import Recording, Step

__all__ = ["Hints", "Observation", "Recording", "Step", "observe"]
