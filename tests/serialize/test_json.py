import copy
import json
import random
import sys
from pathlib import Path

import pytest
import specimens
import torch
from specimens import PROGRAMS, Reverse, assert_same, build, example, outcome
from torch import nn

import graphtap
from graphtap import GraphtapError
from graphtap.graph.printer import show_tree
from graphtap.graph.signatures import full_name, short_name
from graphtap.serialize import MAX_BYTES, VERSION, known

SAVED = Path(__file__).parent / "saved"


def scopes(scope):
    chain = []
    while scope:
        chain.append((scope.kind, scope.name, scope.type, scope.source))
        scope = scope.parent
    return chain


def facts(graph):
    """All that can be asked of a graph, in a form that can be compared."""

    def of_value(v):
        layout = v.shape, v.strides, v.dtype, v.device, v.requires_grad, v.dims
        return (
            v.name,
            *layout,
            repr(v.base),
            repr(v.same),
            v.varies,
            show_tree(v.sample),
            v.label,
            v.stats,
        )

    def of_node(n):
        target = n.target is not None and (full_name(n.target), short_name(n.target))
        place = scopes(n.scope), n.source, n.phase, n.mode, n.marks
        outputs = show_tree(n.result), list(map(of_value, n.outputs))
        return repr(n), target, show_tree(n.arguments), place, outputs, list(map(of_node, n.inner))

    return str(graph), graph.mode, show_tree(graph.arguments), list(map(of_node, graph.nodes))


def reloaded(graph, folder, bind=None, **options):
    graph.save(folder / "g.json", **options)
    return graphtap.load(folder / "g.json", bind=bind)


def training_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with graphtap.record(values=True) as graph:
        Reverse.apply(model(example()), 2.0).sum().backward()
        optimizer.step()
        with pytest.raises(RuntimeError):
            model(torch.ones(5))
    return graph


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_graph_comes_back_whole_and_runs(name, tmp_path):
    program = build(name)
    graph = graphtap.capture(program, example(), values=True)
    loaded = reloaded(graph, tmp_path, weights=True)
    assert type(loaded) is graphtap.Graph
    assert facts(loaded) == facts(graph)
    assert_same(outcome(loaded, 1), outcome(program, 1))
    assert_same(outcome(loaded.to_fx(), 2), outcome(program, 2))


def test_a_training_step_comes_back_and_saves_to_the_same_bytes(tmp_path):
    graph = training_step()
    loaded = reloaded(graph, tmp_path)
    assert facts(loaded) == facts(graph)
    assert len({id(node.scope) for node in loaded.nodes}) == len(
        {id(node.scope) for node in graph.nodes}
    )
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (tmp_path / "g.json").read_text()


def test_a_dynamic_graph_runs_at_other_sizes(tmp_path):
    graph = graphtap.capture(specimens.sized, torch.randn(6, 4), dynamic=True)
    loaded, x = reloaded(graph, tmp_path), torch.randn(10, 4)
    assert facts(loaded) == facts(graph)
    assert_same(loaded(x), specimens.sized(x))


def test_results_are_rebuilt_without_their_classes(tmp_path):
    report = reloaded(graphtap.capture(specimens.structures, example()), tmp_path)(example(1))
    assert type(report) is not specimens.Report
    assert_same([report.scores, report.extra[2, 3][0].high], [example(1).T, example(1) + 1])
    assert_same(report.extra[1].indices, example(1).argmax(1))
    bound = graphtap.load(tmp_path / "g.json", bind={"specimens.Report": specimens.Report})
    assert type(bound(example())) is specimens.Report


def test_weights_keep_their_names_and_strides(tmp_path):
    from safetensors.torch import load_file

    conv, ones = (
        nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last),
        torch.ones(1).expand(3, 3),
    )
    x = torch.randn(1, 3, 4, 4)
    loaded = reloaded(graphtap.capture(lambda x: conv(x) + ones, x), tmp_path, weights=True)
    assert set(load_file(tmp_path / "g.weights.safetensors")) == {"x", "weight", "bias", "constant"}
    assert all(tensor.stride() == value.strides for value, tensor in loaded.tensors.items())
    assert_same(loaded(x), conv(x) + 1)


def test_without_weights_it_says_so(tmp_path):
    graph = graphtap.capture(nn.Linear(4, 4), example())
    with pytest.raises(GraphtapError, match="weights=True"):
        reloaded(graph, tmp_path)(example())
    assert [path.name for path in tmp_path.iterdir()] == ["g.json"]
    graph.save(tmp_path / "g.json", weights=True)
    graphtap.capture(nn.Linear(4, 5), example()).save(tmp_path / "other.json", weights=True)
    weights = (tmp_path / "other.weights.safetensors").replace(tmp_path / "g.weights.safetensors")
    with pytest.raises(GraphtapError, match="another graph"):
        graphtap.load(tmp_path / "g.json")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(GraphtapError, match="cannot read the weights"):
        graphtap.load(tmp_path / "g.json")
    weights.unlink()
    with pytest.warns(graphtap.GraphtapWarning, match="is missing"):
        graphtap.load(tmp_path / "g.json")


def test_weights_that_cannot_be_saved_leave_no_file(tmp_path):
    whole = torch.zeros(4)
    part = whole[:2]
    with torch.device("meta"):
        weightless = graphtap.capture(nn.Linear(4, 4), torch.ones(4))
    for graph, cause in [
        (weightless, "own data"),
        (graphtap.capture(lambda: (part.add_(1), whole + 1)), "shares"),
    ]:
        with pytest.raises(GraphtapError, match=cause):
            graph.save(tmp_path / "g.json", weights=True)
    assert not list(tmp_path.iterdir())


def test_what_is_not_torch_is_bound_by_the_caller(tmp_path):
    generator = torch.Generator()
    graph = graphtap.capture(
        lambda x: Reverse.apply(x, 2.0) + torch.rand(4, generator=generator), example()
    )
    loaded = reloaded(graph, tmp_path)
    assert loaded["Reverse"].arguments["offset"] == 0.5
    with pytest.raises(GraphtapError, match=r"bind=\{'specimens.Reverse': ...\}"):
        loaded(example())
    with pytest.raises(GraphtapError, match=r"'Reverse'. It can bind .*specimens\.Reverse"):
        reloaded(graph, tmp_path, {"Reverse": Reverse})
    with pytest.raises(GraphtapError, match="Generator"):
        reloaded(graph, tmp_path, {"specimens.Reverse": Reverse}).to_fx()
    bound = reloaded(
        graph,
        tmp_path,
        {"specimens.Reverse": Reverse, "torch._C.Generator": generator.manual_seed(1)},
    )
    assert_same(
        bound(example()),
        example() + 0.5 + torch.rand(4, generator=torch.Generator().manual_seed(1)),
    )


@pytest.mark.parametrize(
    "path",
    "this.s os.system builtins.eval builtins.print operator.call "
    "torch.load torch.save torch.from_file torch.hub.load "
    "torch.ops.load_library torch.ops.aten.from_file.default "
    "torch.ops.aten.save torch.ops.aten.__class__ "
    "torch.ops.aten.add.op torch.Tensor.apply_ "
    "torch.Tensor.__getattribute__ torch.Tensor.__class__".split(),
)
def test_a_file_cannot_name_its_way_out_of_torch(path, tmp_path):
    graphtap.capture(torch.sin, example()).save(tmp_path / "g.json")
    document = json.loads((tmp_path / "g.json").read_text())
    document["symbols"]["torch.sin"]["path"] = path
    (tmp_path / "g.json").write_text(json.dumps(document))
    graphtap.load(SAVED / "version1.json")
    before = set(sys.modules)
    with pytest.raises(GraphtapError, match=r"only describes 'torch.sin'"):
        graphtap.load(tmp_path / "g.json")(example())
    assert set(sys.modules) == before


def test_only_a_tensors_own_properties_can_be_read(tmp_path):
    graphtap.capture(lambda x: x.T, example()).save(tmp_path / "g.json")
    (tmp_path / "g.json").write_text(
        (tmp_path / "g.json").read_text().replace('},"T"]', '},"__class__"]')
    )
    with pytest.raises(GraphtapError, match="only describes 'getattr'"):
        graphtap.load(tmp_path / "g.json")(example())


def test_every_function_that_torch_reports_can_be_named():
    functions = [f for group in torch.overrides.get_overridable_functions().values() for f in group]
    unnamed = {
        f.__name__ for f in functions if f.__name__ != "__get__" and known.path_of(f) is None
    }
    assert {name for name in unnamed if "sym_" not in name} <= {*known._UNSAFE, "autocast"}


def test_a_deeply_recursive_program(tmp_path):
    def deep(x, depth):
        return deep(x, depth - 1) if depth else x + 1

    graph = graphtap.capture(deep, (example(), 600))
    assert len(scopes(reloaded(graph, tmp_path)["add"].scope)) == 601


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_version_still_loads_and_runs(version):
    graph = graphtap.load(SAVED / f"version{version}.json", bind={"specimens.Reverse": Reverse})
    assert f"{graph}\n" == (SAVED / "version1.txt").read_text()
    weight, bias, x = (
        graph.tensors[graph["dense.weight"].result],
        graph.tensors[graph["dense.bias"].result],
        example(),
    )
    hidden = torch.nn.functional.linear(x, weight, bias)
    hidden[:, :1] = 0
    report = graph(x.clone())
    assert_same(
        [report.scores, *report.extra["literals"]], [(hidden + 0.5).sin(), *specimens.literals(x)]
    )
    assert_same(report.extra["data"], specimens.data(x))


def test_a_graph_of_version_1_refuses_the_weights_of_a_later_save(tmp_path):
    graphtap.load(SAVED / "version1.json").save(tmp_path / "g.json", weights=True)
    (tmp_path / "g.json").write_bytes((SAVED / "version1.json").read_bytes())
    with pytest.raises(GraphtapError, match="another save"):
        graphtap.load(tmp_path / "g.json")


TEXT = (SAVED / "version2.json").read_text()


def loading(data, folder):
    (folder / "g.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    return graphtap.load(folder / "g.json")


@pytest.mark.filterwarnings("ignore:.*is missing")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_other_tools_rewrote(encoding, tmp_path):
    as_doubles = json.loads(
        TEXT, parse_float=lambda text: int(float(text)) if float(text) % 1 == 0 else float(text)
    )
    rewritten = json.dumps(as_doubles, indent=2, sort_keys=True).replace("\n", "\r\n")
    assert (
        f"{loading(rewritten.encode(encoding), tmp_path)}\n" == (SAVED / "version1.txt").read_text()
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x89PNG\r\n\x1a\n", "not a graphtap file"),
        ('{"model_type": "bert"}', "not a graphtap file"),
        ("[1, 2]", "not a graphtap file"),
        ("name,value\n", "not a graphtap file"),
        (
            TEXT.replace('"version": 2', '"version": 3, "new": []'),
            "newer than this graphtap.*Upgrade",
        ),
        (TEXT.replace('"kind":"op"', '"kind":"op",,', 1), "damaged.*line"),
        (TEXT.replace('"kwargs"', '"Kwargs"', 1), r"damaged at nodes\[\d+\].*'Kwargs'"),
        (TEXT.replace('"float32"', '"float33"', 1), r"damaged at values\[0\].*'float33'"),
        (
            TEXT.replace('"args":[', '"args":[' + "[" * 500 + "]" * 500 + ",", 1),
            "nests more than 100",
        ),
        (TEXT.replace('"args":[', '"args":[' + "[" * 10**5, 1), "nests too deep"),
    ],
    ids=lambda item: item[:20],
)
def test_a_bad_file_is_told_apart(data, message, tmp_path):
    with pytest.raises(GraphtapError, match=f"g.json: .*{message}"):
        loading(data, tmp_path)


def test_a_missing_or_oversized_file(tmp_path):
    with pytest.raises(GraphtapError, match="No such file"):
        graphtap.load(tmp_path / "g.json")
    with (tmp_path / "g.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(GraphtapError, match="too large"):
        graphtap.load(tmp_path / "g.json")


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    for length in [*range(200), *random.Random(0).sample(range(len(TEXT) - 1), 400), len(TEXT) - 2]:
        with pytest.raises(GraphtapError, match="is truncated"):
            loading(TEXT[:length], tmp_path)


ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    10**30,
    0.5,
    float("nan"),
    "",
    "\0\x1b",
    "op",
    "output",
    "function",
    [],
    [0],
    [[]],
    {},
]
ODD += [
    {"value": 0},
    {"tuple": []},
    {"symbol": "torch.sin"},
    {"dict": [[[], 1]]},
    {"namedtuple": []},
    {"record": []},
]


def slots(tree):
    for key, child in (
        tree.items() if type(tree) is dict else enumerate(tree) if type(tree) is list else ()
    ):
        yield tree, key
        yield from slots(child)


@pytest.mark.filterwarnings("ignore:.*is missing")
@pytest.mark.parametrize("count", [150, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_mutated_file_is_refused_or_gives_a_sound_graph(count, tmp_path):
    training_step().save(tmp_path / "step.json")
    documents = [json.loads(text) for text in (TEXT, (tmp_path / "step.json").read_text())]
    places, rng, refused = [list(slots(document)) for document in documents], random.Random(0), 0
    for trial in range(count):
        (parent, key), (donor, other) = rng.sample(places[trial % 2], 2)
        before, parent[key] = (
            parent[key],
            copy.deepcopy(rng.choice([rng.choice(ODD), donor[other]])),
        )
        text, parent[key] = json.dumps(documents[trial % 2]), before
        try:
            graph = loading(text, tmp_path)
        except GraphtapError as error:
            refused += 1
            assert str(error).isprintable()
        else:
            assert all(line.isprintable() for line in facts(graph)[0].split("\n"))
            graphtap.diff(graph, graph)
            graph.save(tmp_path / "g.html")
    assert count / 2 < refused < count
