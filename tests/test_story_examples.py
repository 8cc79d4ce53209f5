import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "frame_hook.py": "calling add with {'a': 3, 'b': 4}\n(3, 12)",
    "python_backend.py": "differs from eager at '1' (torch.tanh)",
    "custom_op_pass.py": "replaced 2 patterns\nswiglu ran\nswiglu ran\nagrees with eager",
    "cpp_backend/main.py": "compile_graph agrees with eager\nlayer_by_layer agrees with eager",
    "extension.py": (
        "{'x': %conv, 'w': %randn, 'b': %randn_1} ['aten.mul.Tensor', 'aten.add.Tensor']"
    ),
    "training_step.py": "backward.1.tanh_backward differentiates 1 at",
    "autograd_function.py": (
        "{'x': %x, 'step': 0.25, 'limit': 1.0} ['div', 'round', 'mul', 'clamp']\ntensor([3., 3.,"
    ),
}


@pytest.mark.filterwarnings("ignore:`torch.jit", "error::graphtap.GraphtapWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if "cpp" in name else ()) for name in PRINTS]
)
def test_example(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert PRINTS[name] in capsys.readouterr().out
