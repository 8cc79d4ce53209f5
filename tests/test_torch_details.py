"""The list of what graphtap relies on in torch is complete, and a torch that lacks something costs only speed."""

import ast
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Generic

import pytest
import torch
from torch.utils._sympy import printers

import graphtap
from graphtap import torch_details
from graphtap.torch_details import Part

PACKAGE = Path(graphtap.__file__).parent
PARTS = {name: part for name, part in vars(torch_details).items() if isinstance(part, Part)}
LISTED = {f"{owner}.{name}" for part in PARTS.values() for owner, name in part.members()}
WORDS = set(re.findall(r"\w+", " ".join([*LISTED, *(text for part in PARTS.values() for text in part.behaviours)])))
OBJECTS = torch._C, torch.Tensor, torch.nn.Module(), torch.ops.aten.add.Tensor, torch.autograd.Function
MEMBERS = {name for thing in OBJECTS for name in dir(thing) if re.fullmatch(r"_[A-Za-z]\w*", name)}
MEMBERS -= set(dir(Generic))


def unlisted(source):
    """Its private names: those under `torch`, and members that torch's objects have, as attributes or in strings."""
    tree = ast.parse(source)
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    paths, words = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            paths.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            paths.update([ast.unparse(node)] * (node not in inner))
            words.update([node.attr] * (ast.unparse(node.value) != "self"))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.update(node.value.split())
    private = {path for path in paths if re.match(r"torch(?!\.ops\.)[\w.]*\._[A-Za-z]", path)}
    paths = {re.match(r"[\w.]*\w", re.sub(r"\.__\w+__.*", "", path))[0] for path in private}
    # A module may stand for its listed members, and the public members of what is listed need no row.
    paths = {path for path in paths if not any(_covers(name, path) for name in LISTED)}
    return paths | {word for word in (words & MEMBERS) - WORDS - own if not hasattr(torch.ops.aten, word)}


def _covers(name, path):
    is_member = path.startswith(f"{name}.") and "._" not in path.removeprefix(name)
    return is_member or f"{name}.".startswith(f"{path}.")


def test_every_private_name_in_the_source_is_listed():
    found = {str(file.relative_to(PACKAGE)): unlisted(file.read_text()) for file in PACKAGE.rglob("*.py")}
    assert not {file: names for file, names in found.items() if names}, "Add them to torch_details.py."


@pytest.mark.parametrize(
    "source",
    ["torch._C._new_thing()", "from torch._dynamo import other", "x._base", "getattr(module, '_forward_hooks')"],
)
def test_the_search_finds_each_kind_of_use(source):
    assert unlisted(source)


def test_every_symbol_that_the_executor_looks_up_is_listed():
    sources = "".join(file.read_text() for file in Path(__file__).parents[1].glob("csrc/*"))
    symbols = set(re.findall(r'"((?:aoti_torch|torch|G?OMP|omp)_\w+)"', sources))
    assert symbols and symbols <= WORDS


@pytest.mark.parametrize("name", PARTS)
def test_this_torch_has_it_all(name):
    newer = {"torch._C._skip_one_hop_torch_function", "torch._C._remove_obj_from_tls"}
    newer |= {"torch._C._get_fa3_sdp_enabled", "torch._C._is_grad_layout_enforcement_enabled"}
    assert set(PARTS[name].lacks()) <= (newer if name == "OPTIONAL" and torch.__version__ < "2.13" else set())


def run(*pieces):
    source = "\n".join(["import torch", *map(textwrap.dedent, pieces)])
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return re.findall(r"GraphtapWarning: (.*)", done.stderr)


def test_importing_checks_without_dynamo_and_leaves_no_trace():
    source = """
        import sys
        state = torch.get_rng_state()
        with torch.device("meta"), torch.inference_mode():
            import graphtap
        assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules
        assert torch.equal(state, torch.get_rng_state())
    """
    assert not run(source)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("del torch._C._has_storage", "_has_storage"),
        ("torch._C._autograd._unsafe_set_version_counter = lambda *_: None", "version counters"),
    ],
)
def test_without_the_core_programs_run_as_python(change, named):
    source = """
        import graphtap
        twice = graphtap.compile(graphtap.pure(lambda x: 2 * x), dynamic=True)
        assert [twice(torch.ones(1)).item() for _ in range(3)] == [2, 2, 2]
        try:
            graphtap.capture(twice, torch.ones(1))
        except graphtap.GraphtapError as error:
            assert "nothing can be captured" in str(error)
        else:
            raise AssertionError
    """
    (warning,) = run(change, source)
    assert named in warning and "plain Python" in warning


@pytest.fixture
def without(monkeypatch):
    def remove(part, owner, name):
        monkeypatch.setattr(torch_details, part, Part(PARTS[part].without, PARTS[part].names))
        monkeypatch.delattr(owner, name)

    return remove


def replay_twice(dynamic):
    for program in (lambda x: x.sin() + 1, lambda x: x.cos() * 2):
        fast = graphtap.compile(program, dynamic=dynamic)
        for x in torch.randn(3, 4):
            assert torch.equal(fast(x), program(x))
        assert graphtap.explain(fast).hits == 2


def test_without_a_detail_of_the_native_backend_aten_runs(without):
    without("NATIVE", torch._C._dynamo.guards, "_reinterpret_tensor")
    with pytest.warns(graphtap.GraphtapWarning, match="_reinterpret_tensor, so graphs run on ATen") as warned:
        replay_twice(dynamic=False)
    assert len(warned) == 1


def test_without_symbolic_sizes_the_calls_are_made_one_by_one(without):
    without("SYMBOLIC", printers, "PythonPrinter")
    with pytest.warns(graphtap.GraphtapWarning, match="PythonPrinter") as warned:
        replay_twice(dynamic=True)
    assert len(warned) == 1


def test_without_a_detail_of_export_the_error_names_it(without, tmp_path):
    graph = graphtap.capture(torch.sin, torch.ones(2))
    without("EXPORT", torch, "_assert_async")
    with pytest.raises(graphtap.GraphtapError, match=r"lacks torch\._assert_async"):
        graph.save(tmp_path / "sin.pt2")
