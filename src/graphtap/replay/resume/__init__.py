"""Resumes replay around a line that cannot be replayed.

The function runs as Python. The statements before and after that line are *pieces*, each of which
is recorded and replayed as a function of its own.
"""

from graphtap.replay.resume.functions import SplitFunctions
from graphtap.replay.resume.loops import LoopFinder
from graphtap.replay.resume.pieces import leave_to_driver

__all__ = ["LoopFinder", "SplitFunctions", "leave_to_driver"]
