"""The PEP 523 frame hook, and the one source of frame and instruction events."""

from graphtap.frames.interception import Frame, intercept

__all__ = ["Frame", "intercept"]
