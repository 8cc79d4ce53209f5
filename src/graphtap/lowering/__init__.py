"""Turns calls into pure ATen graphs."""

from graphtap.lowering.calls import can_lower
from graphtap.lowering.lowered import Lowered, lower
from graphtap.lowering.segment import Segment
from graphtap.lowering.writes import LoweringError

__all__ = ["Lowered", "LoweringError", "Segment", "can_lower", "lower"]
