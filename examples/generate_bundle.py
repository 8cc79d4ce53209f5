"""Exports a language model with its decoding loop as a bundle, and writes text with that.

usage: python generate_bundle.py FOLDER.bundle [PROMPT]

The export is skipped if the folder exists. Writing needs only numpy and the tokenizer.
"""

import runpy
import sys
from pathlib import Path

from tokenizers import Tokenizer

NAME = "distilbert/distilgpt2"
NEW_TOKENS = 20


def export(bundle: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    import graphtap

    model = AutoModelForCausalLM.from_pretrained(NAME).eval()

    def generate(ids: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
        """Greedily, until the text has that many tokens or ends."""
        result = model(ids, logits_to_keep=1)
        token = result.logits.argmax(-1)
        ids = torch.cat([ids, token], 1)
        while (length > ids.shape[1]) & (token != model.config.eos_token_id):
            result = model(token, past_key_values=result.past_key_values)
            token = result.logits.argmax(-1)
            ids = torch.cat([ids, token], 1)
        return ids

    example = torch.tensor([[464, 3290, 318]]), torch.tensor(8)
    with torch.no_grad():
        graph = graphtap.capture(generate, example, dynamic={"ids": [None, "prompt"]})
    print(graph.save(bundle))


def write(bundle: Path, prompt: str) -> str:
    tokenizer = Tokenizer.from_pretrained(NAME)
    run = runpy.run_path(str(bundle / "model.py"))["run"]
    ids = tokenizer.encode(prompt).ids
    (text,) = run([ids], len(ids) + NEW_TOKENS)
    return str(tokenizer.decode(text[0].tolist()))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if not folder.exists():
        export(folder)
    print(write(folder, sys.argv[2] if len(sys.argv) > 2 else "The capital of France is"))
