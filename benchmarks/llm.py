"""A chat model through transformers' own generate(), beside llama.cpp at the same width of weights.

usage: python llm.py [--model NAME|billion] [--only float32,bfloat16,int8,int4] [--tools A,B]

graphtap gets the unchanged program: the model as loaded, cast, or quantised by torchao. llama.cpp
gets the same weights as F32, BF16, Q8_0 and Q4_0, and needs the programs that build_llama_cpp.sh
makes on PATH. `billion` is a Llama of 1.1 billion random parameters.

Figures are median milliseconds for a prompt of 256 tokens, and for each of 64 generated tokens, the
tools taking turns. graphtap's logits must agree with eager's. Beside them is the machine's limit:
for a token, the time to read the weights, and for a prompt, the time to multiply by them. It also
prints how much more memory is resident than after eager, and how much of that is packed weights.
The last line printed is a JSON summary.
"""

import argparse
import functools
import gc
import json
import os
import statistics
import subprocess
import tempfile
import warnings
from typing import NamedTuple

import gguf
import psutil
import torch
import transformers as hf
from speed import report, timed
from torchao import quantization

import graphtap
from graphtap.backends.cpu import profile
from graphtap.backends.cpu.ops.widening import multiplies_bfloat16
from graphtap.compiler import sharing
from graphtap.runtime.memory import release_free_heap

PROMPT, TOKENS, TURNS = 256, 64, 3
EAGER_TOKENS = 4
BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}


class Width(NamedTuple):
    gguf_type: str
    bytes: float  # of a weight, with its share of the scales
    # Products in one instruction, for each of float32's. That takes AVX-512 BF16 and VNNI.
    products: int


WIDTHS = {
    "float32": Width("F32", 4, 1),
    "bfloat16": Width("BF16", 2, 2),
    "int8": Width("Q8_0", 1, 4),
    "int4": Width("Q4_0", 1 / 2 + 4 / 32, 4),
}


def load(name, width):
    dtype = torch.bfloat16 if width == "bfloat16" else torch.float32
    if name == "billion":
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**BILLION), dtype=dtype)
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if width == "int8":
        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    if width == "int4":
        groups = quantization.PerGroup(32)
        config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, groups)
        quantization.quantize_(model, config)
    return model.eval()


def write_gguf(model, path):
    """Only speed is compared, so it has no tokenizer, and rotary heads keep transformers' order."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(path):
    options = f"-o json -r 2 -p {PROMPT} -n {TOKENS} -t {torch.get_num_threads()}".split()
    run = subprocess.run(["llama-bench", *options, "-m", path], capture_output=True, check=True)
    prompt, tokens = json.loads(run.stdout)
    return prompt["avg_ns"] / 1e6, tokens["avg_ns"] / 1e6 / TOKENS


def generating(model, tokens):
    def generate(length, count):
        ids = torch.randint(1000, (1, length))
        options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        options |= {"attention_mask": torch.ones_like(ids), "do_sample": False}
        return timed(lambda: model.generate(ids, **options))[0] * 1e3

    return generate(PROMPT, 1), generate(2, tokens) / tokens


def limit(model, width):
    """Only the last token of a prompt goes through the output layer."""
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    weights = sum(layer.weight.numel() for layer in layers)
    flops = 2 * PROMPT * (weights - model.get_output_embeddings().weight.numel())
    size = int(weights * WIDTHS[width].bytes)
    is_widened = width == "bfloat16" and not multiplies_bfloat16()
    peak = profile.peak() * (1 if is_widened else WIDTHS[width].products)
    return flops / peak * 1e3, size / profile.bandwidth(size) * 1e3


def warmed(model, width):
    ids = torch.randint(1000, (3, 1, 16))
    with torch.no_grad():
        expected = [model(row).logits.float() for row in ids]
    fast = graphtap.compile(model, freeze=True)
    for _ in range(3):
        generating(fast, 8)
    with torch.no_grad():
        for row, right in zip(ids, expected):
            error = (fast(row).logits.float() - right).norm() / right.norm()
            assert error < (1e-4 if width == "float32" else 0.15), error
    return fast


def resident_mb():
    gc.collect()
    release_free_heap()
    return psutil.Process().memory_info().rss / 1e6


def measure(name, width, path, tools):
    model = load(name, width)
    generating(model, 2)
    in_eager = resident_mb()
    fast = warmed(model, width)
    packed = sum(weight.nbytes for weight in sharing._alive.values()) / 1e6
    beyond = resident_mb() - in_eager
    print(f"{width:10}{'memory_mb':11}beyond eager {beyond:.0f}  packed {packed:.0f}")
    runs = {
        "eager": functools.partial(generating, model, EAGER_TOKENS),
        "graphtap": functools.partial(generating, fast, TOKENS),
        "llama.cpp": functools.partial(llama_cpp, path),
        "limit": functools.partial(limit, model, width),
    }
    turns = [{tool: runs[tool]() for tool in [*tools, "limit"]} for _ in range(TURNS)]
    row = {}
    for index, figure in enumerate(("prompt_ms", "token_ms")):
        times = {tool: statistics.median(turn[tool][index] for turn in turns) for tool in turns[0]}
        line = "  ".join(f"{tool} {ms:.4g}" for tool, ms in times.items())
        print(f"{width:10}{figure:11}{line}", flush=True)
        row[figure] = {tool: times[tool] for tool in tools}
    return row


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default=",".join(WIDTHS))
    parser.add_argument("--tools", default="eager,graphtap,llama.cpp")
    options, rows = parser.parse_args(), {}
    tools = options.tools.split(",")
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", graphtap.GraphtapWarning)
    with tempfile.TemporaryDirectory() as folder:
        whole, path = f"{folder}/whole.gguf", f"{folder}/model.gguf"
        if "llama.cpp" in tools:
            write_gguf(load(options.model, "float32"), whole)
        for width in options.only.split(","):
            if "llama.cpp" in tools:
                command = ["llama-quantize", "--pure", whole, path, WIDTHS[width].gguf_type]
                subprocess.run(command, capture_output=True, check=True)
            rows[width] = measure(options.model, width, path, tools)
    report(rows, options.tools)


if __name__ == "__main__":
    os.environ["GRAPHTAP_SYNC"] = "1"  # so that calls run on their plans from the start
    main()
