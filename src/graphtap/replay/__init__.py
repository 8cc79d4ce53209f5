"""`compile`: keeps a program's traces, picks one for each call, falls back to the program, and
explains.
"""

from graphtap.replay.compiled import compile
from graphtap.replay.explanation import Explanation, explain

__all__ = ["Explanation", "compile", "explain"]
