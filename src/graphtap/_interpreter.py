"""Stops, with a reason, an interpreter that graphtap was not written for. setup.py runs it too."""

import platform
import sys
import sysconfig

_found = f"{platform.python_implementation()} {platform.python_version()}"
_is_free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
if _is_free_threaded or not _found.startswith(
    tuple(f"CPython 3.{minor}." for minor in range(11, 15))
):
    raise ImportError(
        f"graphtap needs CPython 3.11 to 3.14 with the GIL, and {sys.executable} is "
        f"{'free-threaded ' if _is_free_threaded else ''}{_found}. Install it in an "
        "environment of one of those versions."
    )
