import sys

import fallbacks
import pytest
import torch

from graphtap.errors import ExportError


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
