"""The CPU as a target for plans that run where there is no torch, as in a bundle."""

from graphtap.backends.cpu.standalone.target import STANDALONE, GuardedLaunch

__all__ = ["STANDALONE", "GuardedLaunch"]
