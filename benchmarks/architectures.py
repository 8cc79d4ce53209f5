"""Tiny instances of transformers' architectures and of torch's nn modules, each with a maker of
fresh inputs.
"""

import contextlib
import inspect
from functools import partial

import huggingface_hub
import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

LARGEST = 30_000_000  # parameters
WIDTH = (
    "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size "
    "embedding_dim d_embed word_embed_proj_dim"
)
SMALL = {
    **dict.fromkeys(WIDTH.split(), 64),
    **dict.fromkeys(
        "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim "
        "n_inner d_inner hidden_dim ffn_hidden_size "
        "moe_intermediate_size shared_expert_intermediate_size "
        "mlp_dim intermediate_size_mlp".split(),
        96,
    ),
    **dict.fromkeys(
        "num_hidden_layers num_layers n_layer n_layers encoder_layers "
        "decoder_layers num_decoder_layers "
        "num_encoder_layers num_experts_per_tok".split(),
        2,
    ),
    **dict.fromkeys(
        "num_attention_heads n_head n_heads num_heads "
        "encoder_attention_heads decoder_attention_heads "
        "num_key_value_heads num_experts num_local_experts n_routed_experts".split(),
        4,
    ),
    **dict.fromkeys("head_dim d_kv d_head".split(), 16),
    **dict.fromkeys(("n_group", "topk_group"), 1),
    "rotary_dim": 8,
    "vocab_size": 256,
    "image_size": 64,
}
PER_LAYER = ("layer_types", "mlp_layer_types", "attention_layers", "layers_block_type")


def shrink(config):
    for name, value in list(vars(config).items()):
        with contextlib.suppress(Exception):
            if isinstance(value, hf.PretrainedConfig):
                shrink(value)
            elif name in SMALL and type(value) is int:
                setattr(config, name, min(value, SMALL[name]))
            elif (
                name.endswith(("token_id", "token_index"))
                and type(value) is int
                and value >= SMALL["vocab_size"]
            ):
                setattr(config, name, 1)
            elif name == "depths":
                setattr(config, name, [min(depth, 2) for depth in value])
            elif name in PER_LAYER and isinstance(value, list):
                setattr(config, name, value[:2])
    return config


def transformers_inputs(model, batch, length):
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 64
    makers = {
        "input_ids": lambda: torch.randint(5, 30, (batch, length)),
        "pixel_values": lambda: torch.randn(
            batch,
            getattr(vision, "num_channels", 3),
            *((side, side) if isinstance(side, int) else side),
        ),
        "input_values": lambda: torch.randn(batch, 400 * length),
        "input_features": lambda: torch.randn(
            batch, config.num_mel_bins, 2 * config.max_source_positions
        ),
    }
    inputs = {model.main_input_name: makers[model.main_input_name]()}
    if "input_ids" in inputs and "attention_mask" in takes:
        inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.long)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(5, 30, (batch, length - 2))
    return (), inputs


def transformers_model(kind):
    # Some configs would fetch a backbone or a kernel.
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    config = shrink(hf.AutoConfig.for_model(kind))
    with torch.device("meta"):
        if sum(p.numel() for p in hf.AutoModel.from_config(config).parameters()) > LARGEST:
            raise ValueError("too large")
    model = hf.AutoModel.from_config(config).eval()
    return model, partial(transformers_inputs, model)


def torch_module(info):
    sample = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=False
    )[0]
    model = info.module_cls(
        *sample.constructor_input.args, **sample.constructor_input.kwargs
    ).eval()

    def fresh(leaf):
        # Shuffling keeps each input in the range that its module needs.
        return (
            leaf.flatten()[torch.randperm(leaf.numel())].view_as(leaf)
            if leaf.is_floating_point()
            else leaf.clone()
        )

    call = sample.forward_input.args, sample.forward_input.kwargs
    return model, lambda batch, length: torch.utils._pytree.tree_map_only(torch.Tensor, fresh, call)


def collection(name):
    """For each member's name, a function that gives its model and `inputs(batch, length)`."""
    if name == "transformers":
        return {kind: partial(transformers_model, kind) for kind in MODEL_MAPPING_NAMES}
    from torch.testing._internal.common_modules import module_db

    return {info.name: partial(torch_module, info) for info in module_db}
