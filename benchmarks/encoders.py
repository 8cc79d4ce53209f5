"""Pretrained encoders in int8, beside ONNX Runtime's dynamic quantisation.

usage: python encoders.py [--only MODEL,...]

Eager and graphtap get the model as torchao's Int8DynamicActivationInt8WeightConfig leaves it. ONNX
Runtime gets the float32 model, and quantises the weights of its matrix products by column.

Figures are median milliseconds a call, the tools taking turns, and the norm of each tool's distance
from float32's last hidden state, relative to that state's. The last line printed is a JSON summary.
"""

import argparse
import copy
import functools
import logging
import os
import tempfile
import warnings

import onnx
import onnxruntime
import torch
import transformers as hf
from general import in_turns
from onnxruntime.quantization import quantize_dynamic
from pretrained import FirstOutput
from speed import report
from torchao import quantization

import graphtap

BERT, MINILM = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
# Each with a batch size and a length.
MODELS = {
    "bert_base": (BERT, 1, 128),
    "minilm_query": (MINILM, 1, 16),
    "minilm_batch": (MINILM, 8, 128),
}
TEXT = (
    "The ferry leaves the harbour at seven, and on a clear day you can see the lighthouse from the"
    " upper deck. Most passengers are commuters, who read or sleep. In winter the crossing is often"
    " cancelled, so the islanders keep a month of flour, fuel and medicine at home. "
)


def on_onnxruntime(model, ids):
    proto = torch.onnx.export(model, (ids,), verbose=False).model_proto
    proto.graph.ClearField("value_info")  # the quantiser transposes weights, and infers shapes anew
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        whole, path = f"{folder}/whole.onnx", f"{folder}/int8.onnx"
        onnx.save(proto, whole)
        quantize_dynamic(whole, path, op_types_to_quantize=["MatMul"], per_channel=True)
        session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return lambda ids: torch.from_numpy(session.run(None, {name: ids.numpy()})[0])


def prepare(name):
    """The calls by tool, and float32's result."""
    source, batch, length = MODELS[name]
    model = FirstOutput(
        hf.BertModel.from_pretrained(source, add_pooling_layer=False), ["input_ids"]
    )
    texts = [(TEXT * 4)[7 * row :] for row in range(batch)]
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids
    quantised = copy.deepcopy(model.eval())
    quantization.quantize_(quantised, quantization.Int8DynamicActivationInt8WeightConfig())
    programs = {
        "eager": quantised,
        "onnxruntime": on_onnxruntime(model, ids),
        "graphtap": graphtap.compile(quantised, freeze=True),
    }
    calls = {tool: functools.partial(program, ids) for tool, program in programs.items()}
    for call in [*calls.values()] * 3:
        call()
    return calls, model(ids)


def measure(name, calls, exact):
    errors = {tool: ((call() - exact).norm() / exact.norm()).item() for tool, call in calls.items()}
    times = {tool: seconds * 1e3 for tool, seconds in in_turns(calls).items()}
    for figure, values in {"ms": times, "error": errors}.items():
        line = "  ".join(f"{tool} {value:.3g}" for tool, value in values.items())
        print(f"{name:16}{figure:8}{line}", flush=True)
    return {"ms": times}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", default=",".join(MODELS))
    names = parser.parse_args().only.split(",")
    logging.disable(logging.WARNING)
    hf.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", graphtap.GraphtapWarning)
    with torch.no_grad():
        report({name: measure(name, *prepare(name)) for name in names}, "graphtap")


if __name__ == "__main__":
    os.environ["GRAPHTAP_SYNC"] = "1"  # so that calls run on their plans from the start
    main()
