import copy
import functools

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[".pt2", ".onnx", ".mlpackage"])
def path(request, tmp_path):
    return tmp_path / f"model{request.param}"


@pytest.fixture(autouse=True, scope="module")
def quicker_converters():
    """Most of a small export's time goes to listing the same ops again."""
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    make_registry = functools.cache(ONNXRegistry.from_torchlib)

    def registry(*args, **kwargs):
        made = copy.copy(make_registry(*args, **kwargs))
        made.functions = {op: list(translations) for op, translations in made.functions.items()}
        return made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(registry))
        patch.setattr(
            utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops)
        )
        yield
