"""Reads a file's JSON object, or says that it is foreign, truncated, newer or too large."""

import json
import re
from pathlib import Path

from graphtap.errors import GraphtapError
from graphtap.serialize import AGAIN, FORMAT, MAX_BYTES, VERSION

_SIGNATURE = re.compile(rf'"format"\s*:\s*"{FORMAT}"')
_BEGINNING = f'{{"format":"{FORMAT}"'


def read_document(path: Path) -> dict[str, object]:
    document = _parse(_text(path), path)
    if type(document) is not dict or document.get("format") != FORMAT:
        raise _foreign(path)
    version = document.get("version")
    if type(version) is int and version > VERSION:
        cause = (
            "the file is newer than this graphtap: it has format version "
            f"{version}, and this reads up to {VERSION}"
        )
        raise GraphtapError(cause, place=path, remedy="Upgrade graphtap.")
    return document


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # zero for a pipe
            data = b"" if size > MAX_BYTES else file.read(size or MAX_BYTES + 1)
    except OSError as error:
        raise GraphtapError(f"cannot read the file: {error.strerror}", place=path) from error
    if max(size, len(data)) > MAX_BYTES:
        raise GraphtapError(
            f"the file is too large: the format's limit is {MAX_BYTES:,} bytes", place=path
        )
    if not data:
        raise GraphtapError("the file is truncated: it is empty", place=path, remedy=AGAIN)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if not _SIGNATURE.search(data[:4096].decode("latin-1")):
            raise _foreign(path) from None
        cause = f"the file is damaged: byte {error.start} is not {error.encoding}"
        raise GraphtapError(cause, place=path, remedy=AGAIN) from None


def _parse(text: str, path: Path) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if not _SIGNATURE.search(text) and not _BEGINNING.startswith("".join(text[:4096].split())):
            raise _foreign(path) from None
        cause = (
            "the file is damaged: "
            f"{'it nests too deep' if isinstance(error, RecursionError) else error}"
        )
        # The parser stops at the start of the last token, if that is cut short.
        if isinstance(error, json.JSONDecodeError) and (
            error.msg.startswith("Unterminated")
            or re.fullmatch(r"[\w.+\\-]*\s*", text[error.pos :])
        ):
            cause = (
                cause
                if error.msg == "Extra data"
                else f"the file is truncated: it ends at line {error.lineno}"
            )
        raise GraphtapError(cause, place=path, remedy=AGAIN) from None


def _foreign(path: Path) -> GraphtapError:
    return GraphtapError(
        "this is not a graphtap file", place=path, remedy='One is written by graph.save("g.json").'
    )
