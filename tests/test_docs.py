"""The examples that a newcomer tries first."""

import re
from pathlib import Path

import pytest

import graphtap

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/compile.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, space := {})
        assert graphtap.explain(space.get("fast") or space["step"]).traces


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
