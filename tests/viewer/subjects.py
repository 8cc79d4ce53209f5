"""Small programs that the tests look at."""

import torch
from torch import nn

import graphtap

HOSTILE = "</script><img src=x onerror=alert(1)>\"'\\N&amp;]\x1b[31m/*data*/"


class Block(nn.Module):
    def __init__(self, hidden=16, p=0.0):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(8, hidden), nn.Dropout(p), nn.Linear(hidden, 8)

    def forward(self, x, scale):
        return x + self.down(self.drop(self.up(x).relu())) * scale


class Tower(nn.Module):
    def __init__(self, blocks=None):
        super().__init__()
        self.blocks = nn.ModuleList(blocks or [Block() for _ in range(12)])
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        mask = x < 0
        x[mask] = 0
        scale = x.mean(-1, keepdim=True)
        for block in self.blocks:
            x = block(x, scale)
        return self.head(x)


def tower(blocks=None, **options):
    torch.manual_seed(0)
    return graphtap.capture(Tower(blocks), torch.randn(2, 5, 8), **options)


def training(steps):
    torch.manual_seed(0)
    model = Tower([Block()])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with graphtap.record() as graph:
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
    return graph


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        return (x * gain).clamp(-1, 1)


@torch.library.custom_op("viewer_tests::blur", mutates_args=())
def blur(x: torch.Tensor) -> torch.Tensor:
    return x.roll(1) + x


def every_kind():
    def program(x):
        y = Twice.apply(torch.ops.viewer_tests.blur(x), 2.5)
        return y.sin() if y.sum() > -99 else y

    return graphtap.capture(program, torch.ones(4))


def hostile(folder):
    """The name is that of a module, its class, an output, the program and its file, and is in a
    source line.
    """
    path = folder / (HOSTILE.replace("/", "|") + ".py")
    path.write_text(
        "def program(layers, x):\n    return "
        f"{{{HOSTILE!r}: layers[{HOSTILE!r}](x) * len('<img src=x>')}}\n"
    )
    names = {}
    exec(compile(path.read_text(), str(path), "exec"), names)
    forward = {"forward": lambda self, x: names["program"](self._modules, x)}
    model = type(HOSTILE, (nn.Module,), forward)()
    model.add_module(HOSTILE, type(HOSTILE + "!", (nn.Linear,), {})(4, 4))
    return graphtap.capture(model, torch.ones(4))
