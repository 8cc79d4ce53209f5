import gc
import os
import sys

import fallbacks
import pytest
import torch

from graphtap.backends.plan_cache import disk, lookup
from graphtap.errors import ExportError

# A test of the background compiler takes it away.
os.environ["GRAPHTAP_SYNC"] = "1"


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Hides the millions of objects that imports have made from the garbage collector.

    Each full collection would go through them all. So would each recording's search for extension
    functions, once any test has loaded an extension.
    """
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _no_earlier_plans(monkeypatch):
    """Each test compiles its own, in this process. Kernels are still shared."""
    monkeypatch.setattr(disk, "default_folder", lambda: None)
    lookup._entries.clear()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_fallbacks():
    """A test that expects one says so with `pytest.warns`."""
    with fallbacks.forbidden():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """coremltools has no wheel for the newest Python, where a test that needs it is skipped."""
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as failure:
        for error in (failure, failure.__context__):  # `raises` and `warns` fail in their turn
            is_missing = isinstance(error, ExportError) and "without the compiled parts" in str(
                error
            )
            if is_missing and sys.version_info >= (3, 14):
                pytest.skip(str(error))
        raise
