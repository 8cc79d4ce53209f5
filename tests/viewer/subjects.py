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


def adamw(steps=1, poison=None, **options):
    """`poison` is applied to the model's result."""
    torch.manual_seed(0)
    model = Tower([Block(), Block()])
    optimizer = torch.optim.AdamW(model.parameters())
    with graphtap.record(**options) as graph:
        for _ in range(steps):
            optimizer.zero_grad()
            result = model(torch.randn(4, 8))
            (poison(result) if poison else result).square().mean().backward()
            optimizer.step()
    return graph


class Memory:
    def __init__(self):
        self.keys = self.values = torch.zeros(0, 8)

    def extend(self, keys, values):
        self.keys = torch.cat([self.keys, keys])
        self.values = torch.cat([self.values, values])
        return self.keys, self.values


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Embedding(20, 8), Attention()

    def forward(self, tokens, memory):
        return self.attention(self.embed(tokens), memory)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.value = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, memory):
        keys, values = memory.extend(self.key(x), self.value(x))
        return (x @ keys.T).softmax(-1) @ values


def decoding():
    """Five tokens of prompt, and then one at a time."""

    def speak(tokens):
        memory = Memory()
        for _ in range(7):
            tokens = model(tokens, memory)[-1:].argmax(-1)
        return tokens

    model = Speaker()
    return graphtap.capture(speak, torch.arange(5))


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
