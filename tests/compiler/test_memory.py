import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from graphtap.compiler.passes.arena import ALIGNMENT, _pack


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 1000), st.integers(0, 9), st.integers(0, 4)),
        min_size=1,
        max_size=30,
    )
)
def test_buffers_that_are_alive_together_lie_apart(buffers):
    sizes, firsts, spans = np.array(buffers).T
    starts, end = _pack(sizes, firsts, firsts + spans)
    for step in range(14):
        alive = [
            (at, at + size)
            for at, (size, first, span) in zip(starts, buffers)
            if 0 <= step - first <= span
        ]
        edges = [edge for at, stop in sorted(alive) if stop > at for edge in (at, stop)]
        assert [*edges, end] == sorted([*edges, end])
    assert not any(start % ALIGNMENT for start in starts)


def test_small_buffers_share_what_a_large_one_left():
    assert _pack(*np.array([(256, 0, 0), (128, 1, 2), (128, 1, 2)]).T) == ([0, 0, 128], 256)
