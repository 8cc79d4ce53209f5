"""A pass that swaps each `silu(gate) * up` for one custom op, before the backend gets the graph."""

import torch
from torch import Tensor, fx, nn

import graphtap

aten = torch.ops.aten


@torch.library.custom_op("example::swiglu", mutates_args=())
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    print("swiglu ran")
    return nn.functional.silu(gate) * up  # your kernel goes here


@swiglu.register_fake
def _(gate: Tensor, up: Tensor) -> Tensor:
    return torch.empty_like(gate)


def use_swiglu(module: fx.GraphModule) -> None:
    def pattern(gate, up):
        return aten.mul.Tensor(aten.silu.default(gate), up)

    def replacement(gate, up):
        return torch.ops.example.swiglu.default(gate, up)

    matches = fx.replace_pattern(module, pattern, replacement)
    print(f"replaced {len(matches)} patterns")


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 32), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


model, x = nn.Sequential(FeedForward(), FeedForward()), torch.randn(4, 8)
fast = graphtap.compile(model, passes=[use_swiglu])
with torch.no_grad():
    fast(x)  # the first call runs the model itself
    torch.testing.assert_close(fast(x), model(x))
print("agrees with eager")
