"""The docs' examples run, their links lead somewhere, and the API reference is the API."""

import contextlib
import doctest
import importlib
import inspect
import re
import types
import webbrowser
from pathlib import Path

import pytest

import graphtap
from graphtap import saving
from graphtap.analysis.diff import Diff
from graphtap.analysis.profile import Profile
from graphtap.backends.plan_cache import background
from graphtap.cli import main
from graphtap.export import pipeline
from graphtap.export.report import ExportReport
from graphtap.graph import Node, Value
from graphtap.replay import Explanation
from graphtap.viewer import page

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
# A `python` block, and the `text` block directly after it, if there is one, which shows what it
# prints.
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
EXAMPLES = {name: EXAMPLE.findall(text) for name, text in PAGES.items()}
MODULES = {module.__name__: module for module in (graphtap, graphtap.backends, graphtap.frames)}
CLASSES = [
    graphtap.Graph,
    Node,
    Value,
    Explanation,
    Profile,
    Diff,
    ExportReport,
    graphtap.frames.Frame,
]


def comparable(output):
    """Without kernels' keys, or the figures that depend on random weights or on versions of Python
    and torch.
    """
    return re.sub(r"\d+(?= guards)|(?<=largest error )\S+|\b[0-9a-f]{16}\b", "N", output)


@pytest.mark.parametrize("name", [name for name in PAGES if EXAMPLES[name]])
def test_examples_run(name, tmp_path, monkeypatch, capsys, request):
    """Those of one page run in turn, as one script, and print what the page says.

    `...` stands for any text.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(webbrowser, "open", lambda url: True)
    if "import peft" in PAGES[name]:  # such models' kernels are not worth the wait
        monkeypatch.delenv("GRAPHTAP_SYNC")
        request.addfinalizer(background.stop)
    script = tmp_path / "example.py"
    script.write_text("\n".join(code for code, _ in EXAMPLES[name]))
    space = {"__name__": "example"}
    lines_before = 0
    for code, shown in EXAMPLES[name]:
        # An export warns of each assumption that its report lists.
        expects_warning = "\nassumed: " in shown
        with (
            pytest.warns(graphtap.GraphtapWarning) if expects_warning else contextlib.nullcontext()
        ):
            exec(compile("\n" * lines_before + code, script, "exec"), space)
        lines_before += code.count("\n") + 1
        printed = capsys.readouterr().out.replace(f"{tmp_path}/", "")
        if shown:
            matches = doctest.OutputChecker().check_output(
                comparable(shown), comparable(printed), doctest.ELLIPSIS
            )
            assert matches, f"{name} shows:\n{shown}\nbut the example prints:\n{printed}"
    if "graphtap.compile(" in script.read_text():
        assert graphtap.explain(space["fast"]).seconds["guards"]


def anchors(text):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"^#+ (.*)", text, re.M)
    }


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"```.*?```", "", PAGES[name], flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", prose):
        path = (ROOT / name).parent / target if target else ROOT / name
        assert path.exists() and (not anchor or anchor in anchors(path.read_text())), (
            f"{target}#{anchor}"
        )


@pytest.mark.parametrize("name", PAGES)
def test_the_source_files_that_are_named_exist(name):
    """A path counts from the root or from the package.

    A bare name of a C++ file is one of the kernels'.
    """
    package = ROOT / "src" / "graphtap"
    folders = [ROOT, package, package / "monitor", package / "backends" / "cpu" / "kernels"]
    paths = re.findall(r"`(?:python )?(\w+/[\w/]*(?:\.\w+)?|\w+\.(?:h|cpp))`", PAGES[name])
    folders.append(package / "export" / "bundle")
    elsewhere = ("build/", "openai-community/", "Python.h", "model.h", "encoder.h")
    in_the_tree = [path for path in paths if not path.startswith(elsewhere)]
    assert [
        path for path in in_the_tree if not any((folder / path).exists() for folder in folders)
    ] == []


def table(title):
    """For each row under a heading of the reference, the code in each cell."""
    section = re.search(
        rf"^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", PAGES["docs/reference/api.md"], re.DOTALL | re.M
    )[1]
    rows = re.findall(r"^\| (`.*)", section, re.M)
    return [[re.findall(r"`(.+?)`", cell) for cell in row.split(" | ")] for row in rows]


def documented(title):
    return {entry.partition("(")[0]: entry for row in table(f"`{title}`") for entry in row[0]}


def spelled(name, thing):
    """As the reference has to give it: with no annotations, and with no signature if users do not
    call it.
    """
    if not inspect.isfunction(thing) and not (inspect.isclass(thing) and name.islower()):
        return name
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()
    ]
    return name + str(inspect.Signature([p for p in parameters if p.name != "self"]))


@pytest.mark.parametrize("title", MODULES)
def test_the_reference_has_all_that_a_module_offers(title):
    module = MODULES[title]
    assert documented(title) == {
        name: spelled(name, getattr(module, name)) for name in module.__all__
    }
    visible = {
        name
        for name, thing in vars(module).items()
        if name[0] != "_" and type(thing) is not types.ModuleType
    }
    assert visible <= set(module.__all__)


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_the_members_in_the_reference_exist(cls):
    names = {*dir(cls), *cls.__dataclass_fields__}
    entries = documented(cls.__name__)
    assert entries and entries == {
        name: spelled(name, getattr(cls, name, None)) for name in names & set(entries)
    }


def test_the_reference_has_every_method_of_a_graph():
    methods = {
        name for name, _ in inspect.getmembers(graphtap.Graph, inspect.isfunction) if name[0] != "_"
    }
    assert methods <= set(documented("Graph"))


def test_the_reference_has_every_format_with_its_options():
    def options(suffix):
        writer = importlib.import_module(f"graphtap.{saving._WRITERS[suffix].module}")
        passed_to = [pipeline.export] * (suffix in saving.suffixes("export")) + [page.render] * (
            writer is page
        )
        return [
            name
            for function in (writer.write, *passed_to)
            for name in inspect.getfullargspec(function).kwonlyargs
        ]

    listed = {suffix: row[1] for row in table("Options of `save`") for suffix in row[0]}
    assert listed == {suffix: options(suffix) for suffix in saving._WRITERS}
    assert listed == {suffix: list(writer.options) for suffix, writer in saving._WRITERS.items()}


def test_the_reference_has_every_environment_variable():
    source = "".join(path.read_text() for path in Path(graphtap.__file__).parent.rglob("*.py"))
    listed = {name for row in table("Environment variables") for name in row[0]}
    assert listed == {"CXX", *re.findall(r'"(GRAPHTAP_\w+)"', source)}


def test_the_page_of_commands_has_every_option(capsys):
    text = PAGES["docs/reference/cli.md"]
    rows = re.findall(r"^\| `(--\w+)`[^|]*\| ([\w ]+) \|", text, re.M)
    for command in re.findall(r"^\| `graphtap (\w+)", text, re.M):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        offered = set(re.findall(r"^  (?:-\w[^,]*, )?(--\w+)", capsys.readouterr().out, re.M)) - {
            "--help"
        }
        assert offered == {flag for flag, commands in rows if command in commands.split()}, command
