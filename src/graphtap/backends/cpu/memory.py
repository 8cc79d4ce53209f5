"""What the CPU target asks of the operating system's memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

import torch

HUGE_PAGE = 2 << 20


def huge_pages(size: int) -> torch.Tensor:
    """At least this many bytes, on huge pages if the system gives them."""
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    return memory[-memory.data_ptr() % HUGE_PAGE :]


def release_free_heap() -> None:
    """glibc keeps the pages that a recording freed, and a plan's memory would come on top."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
