"""Random programs of nested ifs and loops give the same after they are explored, and exported."""

import random

import pytest
import torch
from export.files import load

import graphtap

CONDITIONS = ["{a}[{i}] > {b}[{j}]", "{a}.sum() > 0.3", "{a}[{i}].item() < -0.2", "flag", "n > 1"]
STATEMENTS = [
    "{a} = ({b} * 1.7 + {a}.roll(1)).sin()",
    "{a} = {b}.flip(0) - 0.25",
    "{a}, {b} = {b}, {a}",
    "{a} = {b} * (n + 1) / 3",
    "{a} = {a}.clone(); {a}[{i}] = {b}[{j}]",
    "total += {a}",
    "flag = not flag",
    "n = (n + 1) % 3",
    "n = int({a}.argmax())",
]


def block(rng, depth, in_loop):
    def filled(templates):
        a, b = rng.sample("xyz", 2)
        return rng.choice(templates).format(a=a, b=b, i=rng.randrange(3), j=rng.randrange(3))

    def inner(is_loop=False):
        return [f"    {line}" for line in block(rng, depth - 1, in_loop or is_loop)]

    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["plain", "plain", "if", "else", "exit", "while"][: 6 if depth else 1])
        if kind == "plain":
            lines.append(filled(STATEMENTS))
        elif kind == "exit":
            exits = ["return total - {a}", *["break", "continue"] * 2 * in_loop]
            lines += [f"if {filled(CONDITIONS)}:", f"    {filled(exits)}"]
        elif kind == "while":
            fuel = f"fuel{depth}"
            lines += [f"{fuel} = {filled(['{a}'])}[0].abs().clamp(max=1)", f"while {fuel} > 0.2:"]
            lines += [f"    {fuel} = {fuel} - 0.3", *inner(is_loop=True)]
        else:
            lines += [f"if {filled(CONDITIONS)}:", *inner()]
            lines += ["else:", *inner()] if kind == "else" else []
    return lines


def generated(seed):
    rng, scope = random.Random(seed), {}
    start = "y, z, total, flag, n = x.cos(), x.roll(1), x * 0, False, 0"
    body = [start, *block(rng, 3, False), *block(rng, 2, False), "return total + x - y * z + n"]
    source = "\n    ".join(["def program(x):", *body])
    exec(compile(source, f"<program {seed}>", "exec"), scope)
    return source, scope["program"]


def assert_agrees(run, program, source):
    for x in torch.randn(25, 3):
        torch.testing.assert_close(run(x), program(x), rtol=1e-3, atol=1e-4, msg=source)


def seeds(quick, count):
    return [pytest.param(i, marks=[] if i < quick else [pytest.mark.slow]) for i in range(count)]


@pytest.mark.parametrize("seed", seeds(3, 80))
def test_an_explored_graph(seed):
    source, program = generated(seed)
    assert_agrees(graphtap.capture(program, torch.randn(3)).explore(), program, source)


@pytest.mark.parametrize("seed", seeds(0, 8))
def test_a_file(seed, path):
    source, program = generated(seed)
    graphtap.capture(program, torch.randn(3)).save(path)
    run = load(path)
    assert_agrees(lambda x: run(x)[0], program, source)
