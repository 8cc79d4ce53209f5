"""The page: one file that holds the outline, its layouts, and the script that draws them."""

import base64
import hashlib
import html
import json
import re
import sys
import tempfile
import webbrowser
from importlib import import_module, resources
from pathlib import Path
from typing import Any

from graphtap.analysis.diff import Diff
from graphtap.analysis.profile import Profile
from graphtap.graph import Graph
from graphtap.graph.printer import printable
from graphtap.recorder.process import collecting_less
from graphtap.viewer.data import describe

# Each after those that it imports. They are modules for the type checker, and one script in the
# page.
_SCRIPTS = ("dom", "model", "geometry", "overlays", "drawing", "camera", "panel", "search", "main")


def write(graph: Graph, path: Path, **options: Any) -> None:
    path.write_text(render(graph, **options), encoding="utf-8")


def render(
    graph: Graph,
    *,
    depth: int | None = None,
    profile: Profile | None = None,
    diff: Diff | None = None,
) -> str:
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    script = re.sub(r"^import [^;]*;\n|^export ", "", script, flags=re.MULTILINE)
    with collecting_less():
        data = json.dumps(describe(graph, depth, profile, diff), separators=(",", ":"))
    parts = {
        "title": html.escape(printable(graph.name or "recording")),
        "digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "styles": _asset("page.css"),
        "drawing": _asset("drawing.css"),
        "data": data.replace("<", "\\u003c"),
        "script": script,
    }
    return re.sub(r"/\*(\w+)\*/", lambda match: parts[match[1]], _asset("page.html"))


def embed(graph: Graph, **options: Any) -> str:
    """For a notebook. A frame keeps two graphs, and the notebook's own styles, apart."""
    page = html.escape(render(graph, **options))
    style = "width:100%;height:720px;border:1px solid #8884;border-radius:8px"
    return (
        '<div><iframe sandbox="allow-scripts allow-downloads" '
        f'style="{style}" srcdoc="{page}"></iframe></div>'
    )


def show(graph: Graph, **options: Any) -> None:
    """The file stays in the temporary folder, since the browser reads it later."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        display = import_module("IPython.display").display
        display({"text/html": embed(graph, **options), "text/plain": repr(graph)}, raw=True)
        return
    page = render(graph, **options)
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="graphtap-", suffix=".html", delete=False
    ) as file:
        file.write(page)
    path = Path(file.name)
    if not webbrowser.open(path.as_uri()):
        print(f"Found no browser to open. The page is at {path}", file=sys.stderr)


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")
