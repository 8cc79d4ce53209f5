"""The API on a version of torch that graphtap cannot follow. Programs still run, as plain Python."""

from typing import Any

from graphtap.torch_details import CORE


def compile(program: Any = None, /, **options: Any) -> Any:
    if options.get("fullgraph"):
        CORE.require()
    return compile if program is None else program


def register_export(target: Any, **lowerings: Any) -> None:
    pass


def refuse(*args: Any, **kwargs: Any) -> None:
    CORE.require()


API: dict[str, Any] = {"compile": compile, "pure": compile, "eager": compile, "register_export": register_export}
