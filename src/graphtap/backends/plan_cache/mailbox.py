"""Messages from one process to another, through a file that has no name.

Unlike a pipe it never makes the sender wait, raises no SIGPIPE, and needs no thread to drain it.
"""

from __future__ import annotations

import json
import os
from typing import Any


class Mailbox:
    """One process only sends, and the other only receives."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0

    def send(self, **message: object) -> None:
        content = json.dumps(message).encode() + b"\n"
        while content:
            written = os.pwrite(self._descriptor, content, self._offset)
            self._offset += written
            content = content[written:]

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have arrived whole since the last time."""
        unread = os.fstat(self._descriptor).st_size - self._offset
        if unread <= 0:
            return []
        *lines, _ = os.pread(self._descriptor, unread, self._offset).split(b"\n")
        self._offset += sum(len(line) + 1 for line in lines)
        return list(map(json.loads, lines))
