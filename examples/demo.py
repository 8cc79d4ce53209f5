"""Captures a pretrained sentence encoder, draws it, replays it on graphtap's own kernels, and
compares with eager.
"""

import collections
import os
import statistics
import time

import torch
import transformers as hf

import graphtap

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    [
        "A man is playing the guitar.",
        "Someone performs music on stage.",
        "The stock market fell sharply today.",
    ],
    [
        "A cat sleeps on the sofa.",
        "A kitten naps on the couch.",
        "Trains leave the station every hour.",
    ],
]
LENGTH = 16


def load():
    """The model, and a function from sentences to its inputs."""
    try:
        tokenizer, model = (
            hf.AutoTokenizer.from_pretrained(NAME),
            hf.AutoModel.from_pretrained(NAME),
        )
    except OSError:
        print(f"Could not download {NAME}, so this is the same model with random weights.")
        config = hf.BertConfig(
            hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12
        )
        return hf.BertModel(config), by_bytes
    print(f"Loaded {NAME}.")
    return model, lambda texts: dict(
        tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="pt")
    )


def by_bytes(texts):
    ids = torch.tensor([list(text.encode()[:LENGTH]) for text in texts])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def milliseconds(model, inputs):
    times = []
    for _ in range(40):
        start = time.perf_counter()
        model(**inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def summarise(graph):
    calls = graph.find(kind="op")
    weights = sum(
        torch.Size(node.outputs[0].shape).numel() for node in graph.find(kind="parameter")
    )
    common = collections.Counter(node.target.__name__ for node in calls).most_common(5)
    ops = sum(len(node.inner) for node in calls)
    print(f"\nCaptured {len(calls)} calls ({ops} ATen ops) on {weights / 1e6:.1f} M weights.")
    print("Most common:", ", ".join(f"{name} x{count}" for name, count in common))
    print("The first layer's last calls:")
    for node in graph.find(kind="op", module="encoder.layer.0.*")[-6:]:
        print(f"  {node.name:52}{list(node.outputs[0].shape)}")


@torch.no_grad()
def main():
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    model, encode = load()
    model.eval()
    first, second = map(encode, SENTENCES)

    graph = graphtap.capture(model, kwargs=first)
    summarise(graph)
    graph.save("demo.html")
    print("Open demo.html to see the whole graph.")

    print("\nCompiling kernels, which takes a few seconds the first time...", flush=True)
    fast = graphtap.compile(model, freeze=True, fullgraph=True)
    fast(**first)
    replayed, expected = fast(**second).last_hidden_state, model(**second).last_hidden_state
    assert graphtap.explain(fast).hits == 1
    mask = second["attention_mask"][..., None]
    embeddings = torch.nn.functional.normalize((replayed * mask).sum(1))
    print(f"Replayed on new sentences. Similarity to {SENTENCES[1][0]!r}:")
    for sentence, similarity in zip(SENTENCES[1][1:], embeddings[1:] @ embeddings[0]):
        print(f"  {similarity:5.2f}  {sentence}")
    print(f"Largest difference from eager: {(replayed - expected).abs().max():.1e}")
    before, after = milliseconds(model, second), milliseconds(fast, second)
    print(
        f"eager {before:.2f} ms, graphtap {after:.2f} ms: "
        f"{before / after:.1f}x, on {torch.get_num_threads()} threads"
    )


if __name__ == "__main__":
    os.environ["GRAPHTAP_SYNC"] = "1"  # so that calls run on their plans from the start
    main()
