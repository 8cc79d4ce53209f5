"""Chats with a small pretrained model, through transformers' own generate().

usage: python chat.py [float32|bfloat16|int8|int4] [MODEL]

Each line of the input is a turn. int8 and int4 need torchao. The first turns are slower than the
rest, while graphtap records the model and compiles its kernels.
"""

import argparse
import sys
import time

import torch
import transformers as hf

import graphtap


def load(name, width):
    dtype = torch.bfloat16 if width == "bfloat16" else torch.float32
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if width == "int8":
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    if width == "int4":
        from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

        quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    return model


def main():
    parser = argparse.ArgumentParser()
    widths = ["float32", "bfloat16", "int8", "int4"]
    parser.add_argument("width", nargs="?", choices=widths, default="bfloat16")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()

    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    model = graphtap.compile(load(options.model, options.width), freeze=True)
    streamer = hf.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    messages = []
    print("Type a message. Ctrl-D ends the chat.")
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        start = time.perf_counter()
        tokens = model.generate(**inputs, max_new_tokens=200, streamer=streamer)
        answer = tokens[0, inputs["input_ids"].shape[1] :]
        print(f"[{len(answer) / (time.perf_counter() - start):.0f} tokens a second]\n")
        text = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    main()
