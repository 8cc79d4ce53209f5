"""How large and how quick the page is, on four real programs and on 100,000 nodes. It needs
Chromium on PATH.

usage: python benchmarks/pages.py [PROGRAM...] [--screenshot docs/guides/viewer.png]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf
from playwright.sync_api import sync_playwright
from torch import nn

import graphtap

SCREEN = {"width": 1440, "height": 900}
PAINTED = (
    "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
)
# How long an event takes to reach the screen, in milliseconds.
TIMED = """async ([selector, type, value]) => {
  const [start, target] = [performance.now(), document.querySelector(selector)];
  target.value = value;
  target.dispatchEvent(new Event(type, { bubbles: true }));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""


def _small_llama():
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    }
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=1000, **sizes))


def resnet_50():
    with torch.device("meta"):
        model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)).eval()
    return graphtap.capture(model, torch.empty(1, 3, 224, 224, device="meta"))


def llama_7b():
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig()).eval()
    with torch.no_grad():
        return graphtap.capture(model, torch.zeros(1, 16, dtype=torch.long, device="meta"))


def generate():
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    return graphtap.capture(_small_llama().eval().generate, torch.randint(3, 1000, (1, 6)), options)


def training_step():
    model, tokens = _small_llama(), torch.randint(3, 1000, (2, 6))
    optimizer = torch.optim.AdamW(model.parameters())
    with graphtap.record() as graph:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return graph


def long_training():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(16)))
    optimizer = torch.optim.Adam(model.parameters())
    with graphtap.record() as graph:
        for _ in range(200):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()
    return graph


PROGRAMS = (resnet_50, training_step, generate, llama_7b, long_training)


def measure(browser, graph, path):
    start = time.perf_counter()
    graph.save(path)
    saving = time.perf_counter() - start
    page = browser.new_page(viewport=SCREEN)
    page.goto(path.as_uri())
    shown = page.evaluate(PAINTED)
    boxes = page.locator(".node").count()
    scale = page.evaluate("document.getElementById('scene').getCTM().a")
    click = page.evaluate(TIMED, [".node[aria-expanded=false]", "click", ""])
    search = page.evaluate(TIMED, ["#search", "input", "mm"])
    page.close()
    size = f"{path.stat().st_size / 1e6:.1f} MB"
    times = (f"{milliseconds:.0f} ms" for milliseconds in (shown, click, search))
    return (
        f"{len(graph.nodes):,}",
        f"{saving:.1f} s",
        size,
        str(boxes),
        f"{13 * scale:.1f} px",
        *times,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", type=Path, help="only take the README's picture")
    parser.add_argument("names", nargs="*", help="of programs, if not all")
    options = parser.parse_args()
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        path = Path(folder, "graph.html")
        if options.screenshot:
            llama_7b().save(path)
            page = browser.new_page(
                viewport={"width": 1240, "height": 900}, reduced_motion="reduce"
            )
            page.goto(path.as_uri())
            page.fill("#search", "layers.0.mlp")
            for key in ("Enter", "Escape"):
                page.keyboard.press(key)
            page.screenshot(path=options.screenshot)
            return
        print(
            "| Program | Nodes | Saving | File | Boxes | Headline | First view | Click | Search |\n"
            + "|---" * 9
            + "|"
        )
        for program in [globals()[name] for name in options.names] or PROGRAMS:
            print(
                f"| {program.__name__} | {' | '.join(measure(browser, program(), path))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
