"""Which groups are open in a picture."""

import heapq
from collections.abc import Iterator
from functools import cache
from itertools import count

from graphtap.errors import GraphtapError
from graphtap.viewer.layout import GAP, HEADER, ROW, rows_of, width_of
from graphtap.viewer.outline import Item

MOST_BOXES = 40
# What a 1440 by 900 screen holds beside the side panel, with the text still above ten pixels.
_WIDTH, _HEIGHT = 1260, 970
_LEAST_SHARE = 0.04  # of the work, for a group to be opened unasked
_LEAST_FILLED = 0.6  # of the screen's height


def first_view(root: Item) -> set[Item]:
    """The groups that do most of the work open first, for as long as the picture fits a screen."""
    rows = cache(lambda group: rows_of(len(group.children), [edge[:4] for edge in group.edges]))

    def size(item: Item) -> tuple[int, int]:
        if item not in opened:
            return width_of(item), ROW
        bands: dict[int, list[tuple[int, int]]] = {}
        for child, row in zip(item.shown.children, rows(item.shown)):
            bands.setdefault(row, []).append(size(child))
        width = max(sum(width + 40 for width, _ in band) for band in bands.values())
        return width + 60, HEADER + sum(
            max(height for _, height in band) + GAP for band in bands.values()
        )

    opened, queue, order = {root}, list[tuple[float, int, Item]](), count()
    boxes, latest, priority = len(root.children), root, -1.0
    while True:
        for child in latest.shown.children if latest in opened else ():
            if _opens_to_calls(child) and (share := _share(child, root)) >= _LEAST_SHARE:
                is_cheap = len(child.shown.children) == 1 and child.phase == "forward"
                heapq.heappush(queue, (priority if is_cheap else -share, next(order), child))
        if not queue:
            return opened
        priority, _, latest = heapq.heappop(queue)
        if any(_repeats(latest, other) for other in opened):
            continue
        width_before, height_before = size(root)
        # It is better to scroll than to see the whole model as one box on an empty screen.
        is_needed = _holds_most(latest, root) and height_before < _HEIGHT * _LEAST_FILLED
        opened.add(latest)
        width, height = size(root)
        fits = width <= max(_WIDTH, width_before) and height <= _HEIGHT
        if boxes + len(latest.shown.children) <= MOST_BOXES and (fits or is_needed):
            boxes += len(latest.shown.children)
        else:
            opened.remove(latest)


def _holds_most(item: Item, root: Item) -> bool:
    return item.look != "repeat" and _share(item, root) > 0.5


def _repeats(item: Item, other: Item) -> bool:
    """Whether it would show the same model twice, as a prefill does beside its decode loop."""
    return bool(item.weights) and item.weights == other.weights and item not in other.walk()


def _opens_to_calls(item: Item) -> bool:
    return bool(item.children) and item.node is None


def _share(item: Item, root: Item) -> float:
    """Backward mirrors forward, and an optimizer treats parameters alike, so both come second."""
    share = max(item.calls / max(root.calls, 1), item.flops / max(root.flops, 1))
    return share if item.phase == "forward" else min(share, _LEAST_SHARE)


def open_groups(root: Item, depth: int | None) -> set[Item]:
    if depth is None:
        return first_view(root)
    if type(depth) is not int or depth < 0:
        raise GraphtapError(
            f"depth is {depth!r}", remedy="Give the number of levels to open: 0, 1, 2 and so on."
        )
    return set(_open(root, depth))


def _open(item: Item, depth: int) -> Iterator[Item]:
    yield item
    for child in item.shown.children:
        if child.children and depth:
            yield from _open(child, depth - 1)
