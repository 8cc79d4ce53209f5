import sys

import pytest

from graphtap.errors import ExportError


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """coremltools has no wheel for the newest Python, where a test that needs it is skipped."""
    try:
        return (yield)
    except ExportError as error:
        if sys.version_info >= (3, 14) and "without the compiled parts" in str(error):
            pytest.skip(str(error))
        raise
