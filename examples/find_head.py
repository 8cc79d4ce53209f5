"""Finds the attention heads of GPT-2 that carry "the capital of France is Paris".

It runs the model on a prompt about Italy, gives one head at a time the output that it had for
France, and sees how far the answer moves from Rome to Paris. It downloads the model, about 550 MB.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphtap

NAME = "openai-community/gpt2"
PROMPT = "The capital of {} is the city of"


def head_effects(model, source_ids, base_ids, score):
    """For each layer and head, `score` of the logits when that head has its output for the source.

    Also returns the compiled program.
    """
    layers, heads = model.config.n_layer, model.config.n_head
    # The product of the probabilities and the values: [batch, head, position, feature].
    names = [f"transformer.h.{layer}.attn.matmul_1" for layer in range(layers)]
    from_source = graphtap.extract(model, names)(source_ids)
    chosen = torch.zeros(layers, heads, 1, 1, dtype=torch.bool)

    def swap(layer, name):
        return lambda output: torch.where(chosen[layer], from_source[name], output)

    patches = {name: swap(layer, name) for layer, name in enumerate(names)}
    fast = graphtap.compile(graphtap.patch(model, patches))
    effects = torch.zeros(layers, heads)
    for layer in range(layers):
        for head in range(heads):
            chosen.zero_()[layer, head] = True
            effects[layer, head] = score(fast(base_ids).logits)
    return effects, fast


@torch.no_grad()
def main():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager").eval()
    france, italy = (
        tokenizer(PROMPT.format(country), return_tensors="pt").input_ids
        for country in ("France", "Italy")
    )
    paris, rome = tokenizer(" Paris Rome").input_ids

    def preference(logits):
        return logits[0, -1, paris] - logits[0, -1, rome]

    high, low = preference(model(france).logits), preference(model(italy).logits)
    effects, fast = head_effects(model, france, italy, preference)
    shares, places = ((effects - low) / (high - low)).flatten().topk(3)
    for share, place in zip(shares, places.tolist()):
        layer, head = divmod(place, model.config.n_head)
        print(f"layer {layer}, head {head}: {share:.0%} of the way from Rome to Paris")
    print(f"{graphtap.explain(fast).hits} of {effects.numel()} runs were replayed")


if __name__ == "__main__":
    main()
