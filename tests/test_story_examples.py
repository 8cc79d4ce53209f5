import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import graphtap

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "frame_hook.py": "calling add with {'a': 3, 'b': 4}\n(3, 12)",
    "python_backend.py": "differs from eager at '1' (torch.tanh)",
    "custom_op_pass.py": "replaced 2 patterns\nswiglu ran\nswiglu ran\nagrees with eager",
    "cpp_backend/main.py": "compile_graph agrees with eager\nlayer_by_layer agrees with eager",
    "extension.py": (
        "{'x': %conv, 'w': %randn, 'b': %randn_1} ['aten.mul.Tensor', 'aten.add.Tensor']"
    ),
    "find_head.py": "layer 9, head 8: 49% of the way from Rome to Paris",
    "training_step.py": "backward.1.tanh_backward differentiates 1 at",
    "autograd_function.py": (
        "{'x': %x, 'step': 0.25, 'limit': 1.0} ['div', 'round', 'mul', 'clamp']\ntensor([3., 3.,"
    ),
}
SLOW = ("cpp_backend/main.py", "find_head.py")


@pytest.mark.filterwarnings("ignore:`torch.jit", "error::graphtap.GraphtapWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in PRINTS]
)
def test_example(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert PRINTS[name] in capsys.readouterr().out


@torch.no_grad()
def test_the_search_for_a_head_agrees_with_hooks(monkeypatch):
    from transformers import GPT2Config, GPT2LMHeadModel

    monkeypatch.setattr(graphtap, "compile", partial(graphtap.compile, backend="reference"))
    config = GPT2Config(n_embd=8, n_layer=2, n_head=2, attn_implementation="eager")
    model, (source, base) = GPT2LMHeadModel(config).eval(), torch.randint(100, (2, 1, 5))
    head_effects = runpy.run_path(str(EXAMPLES / "find_head.py"))["head_effects"]
    effects, fast = head_effects(model, source, base, lambda logits: logits[0, -1, 7])
    assert graphtap.explain(fast).hits == 3

    kept = []

    def swap_second_head(_, inputs):
        kept.append(inputs[0])
        return torch.cat([inputs[0][..., :4], kept[0][..., 4:]], -1)

    model.transformer.h[0].attn.c_proj.register_forward_pre_hook(swap_second_head)
    model(source)
    assert effects[0, 1] == model(base).logits[0, -1, 7] != effects[0, 0]
