"""Whatever a saved graph or an --input holds, it is read or clearly refused, soon and in little
memory.

`make fuzz` runs each for FUZZ_SECONDS, from FUZZ_SEED.
"""

import copy
import itertools
import json
import os
import random
import resource
import struct
import time
import warnings
from collections import Counter
from pathlib import Path

import pytest
import specimens
import torch
from faults.children import Child

import graphtap
from graphtap.cli import inputs

SAVED = Path(__file__).parents[1] / "serialize" / "saved"
TEXT = (SAVED / "version1.json").read_text()
lengths = pytest.mark.parametrize("is_long", [False, pytest.param(True, marks=pytest.mark.slow)])


def fuzz(make, read, is_long):
    """`make(rng)` gives a case for `read`.

    A failure names the seed, from which that case comes first.
    """
    first, seconds = (
        int(os.environ.get(name, n)) for name, n in (("FUZZ_SEED", 0), ("FUZZ_SECONDS", 600))
    )
    end, outcomes, slowest, memory = time.monotonic() + seconds, Counter(), 0, peak_megabytes()
    warnings.simplefilter("ignore")
    for seed in itertools.count(first) if is_long else range(200):
        case, start = make(random.Random(seed)), time.process_time()
        try:
            try:
                read(case)
                outcomes["read"] += 1
            except graphtap.GraphtapError as error:
                assert str(error).isprintable() and len(str(error)) < 1000 and error.place, (
                    f"unclear: {error!r:.300}"
                )
                outcomes["refused"] += 1
            slowest = max(slowest, time.process_time() - start)
            assert not is_long or (slowest < 3 and peak_megabytes() - memory < 500)
        except Exception as error:
            error.add_note(f"FUZZ_SEED={seed}")
            raise
        if time.monotonic() > end:
            break
    print(f"{dict(outcomes)} in {time.process_time():.0f} s of processor time", end="; ")
    print(f"the slowest took {slowest:.2f} s; memory rose by {peak_megabytes() - memory} MB")
    assert min(outcomes["read"], outcomes["refused"]) > outcomes.total() / 50


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (
        20 if os.uname().sysname == "Darwin" else 10
    )


def spliced(rng, text, pieces):
    """With a stretch removed, repeated, or replaced by one of the pieces."""
    start = rng.randrange(len(text) + 1)
    stop = min(start + rng.choice([0, 1, 1, 2, 8, 100]), len(text))
    middle = rng.choice([text[:0], text[start:stop], rng.choice(pieces), rng.choice(pieces)])
    return text[:start] + middle * rng.choice([1] * 12 + [2, 70, 5000]) + text[stop:]


# Saved graphs

NUMBERS = [
    -1,
    0,
    1,
    2,
    3,
    64,
    1 << 31,
    1 << 40,
    (1 << 63) - 1,
    1 << 64,
    10**400,
    0.5,
    1e308,
    float("nan"),
]
WORDS = [
    "",
    "\0\x1b",
    "\ud800",
    "x" * 5000,
    "op",
    "output",
    "function",
    "meta",
    "cuda:99",
    "qint8",
    "bool",
    "__class__",
]
TAGS = (
    "value tuple size slice range complex dict record namedtuple "
    "symbol int float device array dtype"
).split()
BYTES = [
    b"\0",
    b"\xff",
    b"\xef\xbb\xbf",
    b"\r\n",
    b"[",
    b'{"tuple":[',
    b"]",
    b"}",
    b'"',
    b"\\",
    b",",
    b"9",
    b"-",
    b"e",
]


def slots(tree):
    for key, child in (
        tree.items() if type(tree) is dict else enumerate(tree) if type(tree) is list else ()
    ):
        yield tree, key
        yield from slots(child)


def invented(rng, depth=3):
    kind = rng.randrange(5 if depth else 3)
    if kind < 3:
        return rng.choice([NUMBERS, WORDS, [None, True, {}]][kind])
    return (
        [invented(rng, depth - 1) for _ in range(rng.randrange(4))]
        if kind == 3
        else {rng.choice(TAGS): invented(rng, depth - 1)}
    )


def mutated(rng, text):
    """Still JSON."""
    places = list(slots(document := json.loads(text)))
    for _ in range(rng.choice([1, 1, 2, 4])):
        parent, key = rng.choice(places)
        donor, other = rng.choice(
            [(p, k) for p, k in places if k == key] if rng.random() < 0.7 else places
        )
        try:
            alike = {int: NUMBERS, str: WORDS}.get(type(parent[key]), [[], {}])
            parent[key] = copy.deepcopy(
                rng.choice([donor[other], donor[other], rng.choice(alike), invented(rng)])
            )
            if (luck := rng.random()) < 0.1:
                del parent[key]
            elif luck < 0.15 and type(parent) is list:
                parent[key:key] = [parent[key]] * rng.choice([1, 300])
        except LookupError:  # an earlier change removed it
            pass
    return json.dumps(document).encode()


def damaged(rng, graph, weights):
    way = rng.randrange(10)
    if way == 0 and weights:
        end = 8 + struct.unpack("<Q", weights[:8])[0]
        header = mutated(rng, weights[8:end])
        return graph, rng.choice(
            [struct.pack("<Q", len(header)) + header + weights[end:], spliced(rng, weights, BYTES)]
        )
    if way == 1:
        return spliced(
            rng, graph.decode().encode(rng.choice(["utf-8", "utf-16", "utf-32-be"])), BYTES
        ), weights
    return spliced(rng, graph, BYTES) if way == 2 else mutated(rng, graph), weights


@lengths
def test_the_graph_loader(is_long, tmp_path):
    paths, samples = (tmp_path / "g.json", tmp_path / "g.weights.safetensors"), []
    graphs = [
        graphtap.capture(specimens.build(name), specimens.example(), values=True)
        for name in specimens.PROGRAMS
    ]
    for graph in (*graphs, graphtap.capture(specimens.sized, torch.randn(6, 4), dynamic=True)):
        graph.save(paths[0], weights=True)
        samples.append([path.read_bytes() for path in paths])
    samples.append([TEXT.encode(), (SAVED / "version1.weights.safetensors").read_bytes()])

    def read(contents):
        for path, content in zip(paths, contents):
            path.unlink()
            path.write_bytes(content)
        graph = graphtap.load(paths[0])
        assert all(line.isprintable() for line in str(graph).split("\n"))

    Child(fuzz, lambda rng: damaged(rng, *rng.choice(samples)), read, is_long).result(patience=None)


@pytest.mark.filterwarnings("ignore:.*is missing")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_bom_other_line_ends_and_other_indentation(encoding, newline, tmp_path):
    for text in (
        TEXT,
        *(json.dumps(json.loads(TEXT), indent=indent) for indent in (None, 0, 4, "\t")),
    ):
        (tmp_path / "g.json").write_text(f"\n{text}\n\n", encoding, newline=newline)
        assert f"{graphtap.load(tmp_path / 'g.json')}\n" == (SAVED / "version1.txt").read_text()


# --input

SPECS = [
    "1x3x8x8",
    "mask=1x16:bool",
    "(2, 0, 3):int64",
    "f16[4, 4]",
    "torch.Size([5]) dtype=np.uint8",
    "flag=True",
]
DTYPES = [name for name, member in vars(torch).items() if isinstance(member, torch.dtype)]
PIECES = [
    *"0123456789xX*,:;@ =()[]_-.'\"\t\r\n\0\\",
    "9" * 9,
    "9" * 19,
    "x0",
    "x1",
    "size(",
    "\ud800",
    "\ufeff",
    "\ufdfa",
]
PIECES += [
    "\N{ARABIC-INDIC DIGIT THREE}",
    "\N{SUPERSCRIPT TWO}",
    "\N{MULTIPLICATION SIGN}",
    "\N{NO-BREAK SPACE}",
]


def typed(rng):
    sizes = "x".join(
        str(rng.choice([1, 2, 3, *NUMBERS[1:10]])) for _ in range(rng.choice([1, 2, 3, 70]))
    )
    spec = rng.choice([*SPECS, f"{sizes}:{rng.choice(DTYPES)}", f"2x3:{rng.choice(DTYPES)}"])
    for _ in range(rng.randrange(4)):
        spec = spliced(rng, spec[:10_000], PIECES)
    return spec


@lengths
def test_the_input_parser(is_long, monkeypatch):
    def read(case):
        args, kwargs = inputs.settle(lambda x, mask=1.0, size=(1, 2): None, *inputs.parse(*case))
        assert len(args) + len(kwargs) == len(case[0]) and all(map(str.isidentifier, kwargs))
        is_plain = [
            x is None or type(x) in (bool, int, float, tuple, list)
            for x in (*args, *kwargs.values())
        ]
        assert all(
            plain or x.device.type == case[1]
            for plain, x in zip(is_plain, (*args, *kwargs.values()))
        )

    def make(rng):
        return [typed(rng) for _ in range(rng.choice([1, 1, 2]))], rng.choice(["cpu", "meta"])

    # A large tensor that is asked for is no fault.
    monkeypatch.setattr(inputs, "MOST_ELEMENTS", 1 << 16)
    Child(fuzz, make, read, is_long).result(patience=None)
