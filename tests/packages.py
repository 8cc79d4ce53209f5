"""Installs the sdist, the wheel and the git repository in new environments, and uses each as a
newcomer would.

Each argument is a Python, all of one version, whose environment holds torch and nothing else. The
new environments borrow that torch. The wheel is tried with each, and the other two with the first.
What is built is the last commit.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = """
import torch

def build():
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32)
    return torch.nn.Sequential(*layers), torch.randn(4, 16)

if __name__ == "__main__":
    import sys, warnings, graphtap
    warnings.simplefilter("error", graphtap.GraphtapWarning)
    assert graphtap.__file__.startswith(sys.prefix)
    model, x = build()
    fast = graphtap.compile(model, fullgraph=True)
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(fast(x), model(x))
    assert graphtap.explain(fast).hits == 2
    print(torch.__version__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def hide_node(folder):
    folder.mkdir()
    for place in filter(Path.is_dir, map(Path, os.defpath.split(os.pathsep))):
        for program in place.iterdir():
            if (
                program.name not in ("node", "nodejs", "npm", "npx")
                and not (folder / program.name).is_symlink()
            ):
                (folder / program.name).symlink_to(program)
    os.environ["PATH"] = str(folder)
    os.environ.pop("PYTHONPATH", None)


def environment(python, folder):
    """The new environment's Python."""
    run(python, "-m", "venv", folder)
    site = "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"
    Path(run(folder / "bin/python", *site), "torch.pth").write_text(run(python, *site))
    return folder / "bin/python"


def build(python, folder):
    """The sdist, and the wheel that is made from it."""
    run("git", "clone", ROOT, folder / "clone")
    builder = environment(python, folder / "builder")
    run(builder, "-m", "pip", "install", "build")
    run(builder, "-m", "build", "--outdir", folder / "dist", folder / "clone")
    (sdist,), (wheel,) = folder.glob("dist/*.tar.gz"), folder.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (extension,) = [
            archive.extract(name, folder) for name in archive.namelist() if "/_C.cpython" in name
        ]
        assert any("/prebuilt/gemm-" in name for name in archive.namelist())
        missing = set(run("git", "ls-files", cwd=folder / "clone/src").split()) - set(
            archive.namelist()
        )
    assert not missing, f"the wheel lacks {missing}"
    needed = [
        line for line in run("readelf", "--dynamic", extension).splitlines() if "NEEDED" in line
    ]
    assert not [line for line in needed if any(name in line for name in ("omp", "torch", "c10"))], (
        needed
    )
    return sdist, wheel


def use(source, python, folder):
    python = environment(python, folder)
    run(python, "-m", "pip", "install", source)
    (folder / "model.py").write_text(MODEL)
    there = {"cwd": folder, "env": os.environ | {"GRAPHTAP_CACHE_DIR": str(folder / "cache")}}
    version = run(python, "model.py", **there)
    assert list(folder.glob("cache/**/*.so")), "no kernel was compiled"
    graphtap = python.with_name("graphtap")
    assert json.loads(
        run(graphtap, "bench", "model.py:build", "--seconds", "0.1", "--json", **there)
    )
    for name, sign in (("model.html", "<script"), ("model.svg", "<svg")):
        assert "Linear" in run(graphtap, "show", "model.py:build", "-o", name, **there)
        assert sign in (folder / name).read_text()
    print(f"{Path(source).name} works with torch {version}", flush=True)


if __name__ == "__main__":
    pythons = [Path(argument).absolute() for argument in sys.argv[1:]] or sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        hide_node(Path(scratch, "bin"))
        sdist, wheel = build(pythons[0], Path(scratch))
        trials = [*((wheel, python) for python in pythons), (sdist, pythons[0])]
        for number, (source, python) in enumerate(
            [*trials, (f"git+{Path(scratch, 'clone').as_uri()}", pythons[0])]
        ):
            use(source, python, Path(scratch, f"environment{number}"))
