"""Hugging Face models, and inputs that suit them. No code from a model's repository is run."""

import importlib
import inspect
import os
from typing import Any

import torch

from graphtap.errors import GraphtapError

KINDS = (
    "MODEL is a saved graph (.json), file.py:name, "
    "package.module:name, or a Hugging Face name or folder."
)
_TOKENS, _DECODER_TOKENS, _SAMPLES = 16, 4, 16_000


def load(name: str, is_meta: bool) -> object:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        cause = "this looks like a Hugging Face model, which needs transformers"
        raise GraphtapError(cause, place=name, remedy="Run: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        reason = " ".join(str(error).partition("\n\n")[0].split()).rstrip(".")
        if os.path.isdir(name):
            raise GraphtapError(f"cannot read its config.json: {reason}", place=name) from None
        cause = f"found no such file, and no Hugging Face model that can be read ({reason})"
        raise GraphtapError(cause, place=name, remedy=KINDS) from None
    named = (
        getattr(transformers, architecture, None) for architecture in config.architectures or ()
    )
    cls: Any = next(
        (c for c in named if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)),
        None,
    )
    if is_meta:
        with torch.device("meta"):
            return cls._from_config(config) if cls else transformers.AutoModel.from_config(config)
    try:
        return (cls or transformers.AutoModel).from_pretrained(
            name, config=config, trust_remote_code=False
        )
    except OSError as error:
        remedy = "With --meta, show and profile need only the config."
        raise GraphtapError(
            f"could not load its weights ({error})", place=name, remedy=remedy
        ) from None


def is_from_hub(program: object) -> bool:
    return hasattr(program, "config") and hasattr(program, "main_input_name")


def infer_inputs(model: Any, given: set[str], device: str) -> dict[str, object]:
    """What the model needs besides the arguments in `given`."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name
    wanted = [main] if isinstance(main, str) else list(main)
    # Two towers, as in CLIP.
    if hasattr(config, "vision_config") and not hasattr(model, "generate"):
        wanted += "input_ids", "pixel_values"
    if "inputs_embeds" in given:
        wanted = []
    wanted += (
        ["decoder_input_ids"]
        if getattr(config, "is_encoder_decoder", False) and "labels" not in given
        else []
    )
    inputs = {}
    for name in dict.fromkeys(name for name in wanted if name in accepted and name not in given):
        if name not in _MAKERS:
            raise GraphtapError(
                f"cannot tell what {name} should be", remedy=f"Give it with --input {name}=SHAPE."
            )
        made = _MAKERS[name](config)
        inputs[name] = made.to(device, model.dtype if made.is_floating_point() else None)
    return inputs


def inputs_to_ship(
    model: Any, inferred: dict[str, Any], given: dict[str, Any], is_static: bool
) -> dict[str, object]:
    """The inferred inputs as a batch, and the rest of what the model's preprocessor makes."""
    tensors = [each for each in given.values() if isinstance(each, torch.Tensor) and each.dim()]
    # Models take other paths for a batch of one.
    batch = len(tensors[0]) if tensors else 1 if is_static else 2
    inputs = {name: torch.cat([tensor] * batch) for name, tensor in inferred.items()}
    accepted, known = inspect.signature(model.forward).parameters, inputs | given
    made = _preprocessor_outputs(model.name_or_path)
    for name in made or (["attention_mask"] if "input_ids" in known else []):
        if name in accepted and name not in known and name in _COMPANIONS:
            owners, make = _COMPANIONS[name]
            if owner := next((each for each in owners if each in known), None):
                inputs[name] = make(known[owner])
    return {name: inputs[name] for name in accepted if name in inputs}


def _preprocessor_outputs(name: str) -> list[str]:
    """The keys of what its tokenizer or processor gives. There are none if it cannot be loaded."""
    transformers = importlib.import_module("transformers")
    for loader in ("AutoProcessor", "AutoTokenizer") if name else ():
        try:
            loaded = getattr(transformers, loader).from_pretrained(name, trust_remote_code=False)
            names = list(loaded.model_input_names)
        except Exception:
            continue
        extractor = getattr(loaded, "feature_extractor", loaded)
        if not getattr(extractor, "return_attention_mask", True):  # as for Whisper
            return [name for name in names if name != "attention_mask"]
        return names
    return []


def open_dimensions(arguments: dict[str, object]) -> dict[str, list[str | None]]:
    """Names for the sizes of a model's inputs that a tokenizer or a processor does not fix."""
    tensors = {n: x for n, x in arguments.items() if isinstance(x, torch.Tensor) and x.dim()}
    length = "samples" if "input_values" in tensors and "input_ids" not in tensors else "length"
    # A model with two towers compares any number of images with any number of texts.
    images = "images" if "input_ids" in tensors else "batch"
    found: dict[str, list[str | None]] = {}
    for name, tensor in tensors.items():
        if name in ("pixel_values", "pixel_mask"):
            found[name] = [images]
        elif tensor.dim() == 2 and name.startswith("decoder_"):
            found[name] = ["batch", "decoder_length"]
        elif tensor.dim() == 2 or name == "inputs_embeds":
            found[name] = ["batch", length]
        else:
            found[name] = ["batch"]
    return found


def _part(config: object, *names: str) -> object:
    return next((part for name in names if (part := getattr(config, name, None))), config)


def _tokens(config: object, length: int) -> torch.Tensor:
    text = _part(config, "text_config", "decoder")
    length = min(length, max(getattr(text, "max_position_embeddings", None) or length, 1))
    return torch.randint(min(getattr(text, "vocab_size", 100), 1000), (1, length))


def _pixels(config: object) -> torch.Tensor:
    vision = _part(config, "vision_config", "encoder")
    size = getattr(vision, "image_size", None) or 224
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    return torch.randn(
        1,
        *frames,
        getattr(vision, "num_channels", 3),
        *([size] * 2 if isinstance(size, int) else size),
    )


def _features(config: object) -> torch.Tensor:
    if hasattr(config, "num_mel_bins"):
        return torch.randn(1, config.num_mel_bins, 2 * getattr(config, "max_source_positions", 50))
    return torch.randn(1, 100, getattr(config, "input_feat_per_channel", 80))


def _samples(config: Any) -> torch.Tensor:
    is_spectrogram = hasattr(config, "num_mel_bins")
    return (
        torch.randn(1, config.max_length, config.num_mel_bins)
        if is_spectrogram
        else torch.randn(1, _SAMPLES)
    )


_MAKERS: dict[str, Any] = {
    "input_ids": lambda config: _tokens(config, _TOKENS),
    "decoder_input_ids": lambda config: _tokens(config, _DECODER_TOKENS),
    "pixel_values": _pixels,
    "input_features": _features,
    "input_values": _samples,
}
# What a preprocessor makes beside a main input: the inputs that it may go with, and its maker.
_COMPANIONS: dict[str, tuple[tuple[str, ...], Any]] = {
    "attention_mask": (
        ("input_ids", "inputs_embeds", "input_values"),
        lambda x: torch.ones(x.shape[:2], dtype=torch.int64),
    ),
    "token_type_ids": (
        ("input_ids", "inputs_embeds"),
        lambda x: torch.zeros(x.shape[:2], dtype=torch.int64),
    ),
    "pixel_mask": (("pixel_values",), lambda x: torch.ones_like(x[:, 0], dtype=torch.int64)),
}
