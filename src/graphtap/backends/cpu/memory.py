"""What the CPU target asks of the operating system's memory."""

from __future__ import annotations

import mmap

import torch

from graphtap.signals import reraise_interrupt

HUGE_PAGE = 2 << 20


def huge_pages(size: int) -> torch.Tensor:
    """At least this many bytes, on huge pages if the system gives them."""
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    try:
        pages.madvise(mmap.MADV_HUGEPAGE)
    except (AttributeError, OSError) as error:
        reraise_interrupt(error)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    return memory[-memory.data_ptr() % HUGE_PAGE :]
