"""More programs like those in deployed.py: other ways to read a number, to keep state and to
compute with a size.
"""

import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor

# Numbers that are read from tensors


def numbers_read_with_tolist():
    return (
        (lambda x: x / sum(x.tolist()) + max(x.tolist()) * x.tolist()[1]),
        randn(3),
        None,
        [randn(3)],
    )


def number_ends_a_slice():
    return (
        (lambda x: x[: int(x[0])].sum()),
        tensor([2.0, 3, 4]),
        None,
        [tensor([n, 1.0, 7]) for n in (1, -1, 9)],
    )


def number_goes_through_math_and_numpy():
    program = lambda x: (
        x * math.sqrt(x.var().item()) + math.exp(float(x.mean())) + float(np.log(x.norm().item()))
    )
    return program, randn(4), None, [randn(4)]


def numbers_are_divided():
    program = lambda x: x + int(x[0]) // 4 + int(x[1]) % -3 + x[2].item() // 0.75
    return program, tensor([1.0, 2, 3]), None, [tensor([-3.0, 7, -2])]


def tensor_made_of_elements():
    return (lambda x: tensor([x[0], x[1] * 2, x[2].item()])), randn(3), None, [randn(3)]


def number_of_classes_from_the_data():
    return (lambda x: F.one_hot(x.long()).float()), tensor([0.0, 2]), None, [tensor([4.0, 1])]


def number_picks_from_a_list():
    return (lambda x: x * [1.0, 2, 3][x.argmin()]), tensor([0.0, 1, 2]), None, [tensor([3.0, 1, 2])]


def number_counts_a_loop():
    return (
        (lambda x: sum(x * i for i in range(int(x[0])))),
        tensor([2.0, 1]),
        None,
        [tensor([3.0, 1])],
    )


def number_goes_through_text():
    return (lambda x: x * float(f"{x.sum().item():.1f}")), randn(4), None, [randn(4)]


def branch_on_a_count():
    program = lambda x: x[x > 0].mean() if x[x > 0].numel() else x.sum()
    return program, tensor([0.0, 2, 2]), None, [torch.ones(3), -torch.ones(3)]


def branch_in_numpy():
    return (lambda x: x * 2 if x.numpy().sum() > 0 else x), torch.ones(3), None, [-torch.ones(3)]


# Errors that the program catches


def division_that_may_raise():
    def program(x):
        try:
            return x * (1 / x[0].item())
        except ZeroDivisionError:
            return x

    return program, tensor([2.0, 1]), None, [tensor([0.0, 1])]


def error_that_the_example_raises():
    def program(x):
        try:
            return x[x[0].long()]
        except IndexError:
            return x[0]

    return program, tensor([7.0, 1]), None, [tensor([1.0, 5])]


def error_that_every_input_raises():
    def program(x):
        try:
            return x.view(2, 2)
        except RuntimeError:
            return x * 2

    return program, randn(3), None, [randn(3)]


# State


class _Module(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.table = step, 0, torch.zeros(0)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.calls += 1
        return self.step(self, x)


def counter_that_never_matters():
    return _Module(lambda self, x: x * 2), randn(3), None, [randn(3)]


def counter_that_matters_later():
    return _Module(lambda self, x: x * 2 if self.calls > 9 else x), randn(3), None, [randn(3)] * 10


def counter_in_a_closure():
    calls = 0

    def program(x):
        nonlocal calls
        calls += 1
        return x * calls

    return program, randn(3), None, [randn(3)]


def buffer_that_is_replaced():
    def step(self, x):
        self.mean = self.mean * 0.9 + x * 0.1
        return x - self.mean

    return _Module(step), randn(3), None, [randn(3)]


def history_in_a_list():
    history = []

    def program(x):
        history.append(x)
        return torch.stack(history).mean(0)

    return program, randn(3), None, [randn(3)]


def table_that_grows():
    def step(self, x):
        if len(self.table) < len(x):
            self.table = torch.arange(len(x)).float()
        return x + self.table[: len(x)]

    return _Module(step), randn(5), {"x": ["n"]}, [randn(3), randn(9)]


def number_drawn_in_python():
    return (lambda x: x * 2 if random.random() < 1e-6 else x), randn(3), None, [randn(3)]


# Sizes


def branch_on_an_empty_batch():
    return (
        (lambda x: x.sum(0) if len(x) else torch.ones(2)),
        randn(8, 2),
        {"x": ["n", None]},
        [randn(0, 2)],
    )


def root_of_a_size():
    return (
        (lambda x: x.reshape(int(math.sqrt(len(x))), -1).sum(0)),
        randn(16),
        {"x": ["n"]},
        [randn(9), randn(25)],
    )


def rounded_sizes():
    program = lambda x: (
        x + round(len(x) * 0.5) + 10 * math.floor(len(x) / -4) + 100 * math.ceil(len(x) / 3)
    )
    return program, randn(8), {"x": ["n"]}, [randn(5), randn(7), randn(12)]


def size_goes_through_numpy():
    return (
        (lambda x: x / np.sqrt(len(x)) + int(np.prod(x.shape))),
        randn(8),
        {"x": ["n"]},
        [randn(5)],
    )


def padded_to_a_multiple():
    program = lambda x: F.pad(x, (0, -len(x) % 4)).view(-1, 4).sum(0)
    return program, randn(6), {"x": ["n"]}, [randn(9), randn(8), randn(2)]


# Ops


def cross_entropy_on_probabilities():
    return (
        (lambda x: F.cross_entropy(x, x.flip(1).softmax(1))),
        randn(3, 4),
        None,
        [randn(3, 4) * 80],
    )


def division_of_large_integers():
    return (
        (lambda x: torch.stack([x // 7, x % -7])),
        tensor([5, 9]),
        None,
        [tensor([2**24 + 3, -(2**27) - 1])],
    )


def reciprocal_and_log_softmax():
    return (
        (lambda x: torch.stack([1 / x, x.log_softmax(0)])),
        randn(3),
        None,
        [tensor([1e-4, 200, -1e-3])],
    )


def tiny_epsilon():
    return (lambda x: x / (x.abs() + 1e-12)), randn(3), None, [torch.zeros(3)]


def batch_norm_in_training():
    return (
        (lambda x: F.batch_norm(x, None, None, training=True)),
        randn(4, 3),
        None,
        [randn(4, 3) + 50],
    )


def tails():
    return (
        (lambda x: torch.stack([x.sigmoid().log(), (-x / 5).erfc().log()])),
        randn(3),
        None,
        [tensor([-30.0, -18, 1])],
    )


def mean_of_nothing():
    return (lambda x: x[x > 0].mean()), tensor([1.0, 2]), None, [tensor([-1.0, -2])]


def infinities_behind_a_mask():
    program = lambda x: x.triu(1) + x.masked_fill(torch.ones(3, 3).tril() > 0, -math.inf)
    return program, randn(3, 3), None, [torch.full((3, 3), math.inf), torch.full((3, 3), -math.inf)]


def least_integer_as_a_mask():
    program = lambda x: x.masked_fill(x == 0, torch.iinfo(x.dtype).min).max()
    return program, tensor([0, 2]), None, [tensor([0, -5])]
