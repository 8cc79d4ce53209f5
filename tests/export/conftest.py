import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[".pt2", ".onnx", ".mlpackage"])
def path(request, tmp_path):
    return tmp_path / f"model{request.param}"
