"""torch's modules that run as one kernel in inference, inside which there is nothing to reach."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from torch import nn

_KERNELS = {
    nn.TransformerEncoderLayer: "_transformer_encoder_layer_fwd",
    nn.MultiheadAttention: "_native_multi_head_attention",
}


def unfused_paths(modules: Mapping[str, nn.Module], names: Collection[str]) -> set[str]:
    """The modules that have to skip their kernel, as a layer does if it has a hook inside."""
    paths = set()
    for path, module in modules.items():
        for cls, kernel in _KERNELS.items():
            if isinstance(module, cls):
                prefix = f"{path}." if path else ""
                inside = [name for name in names if name.startswith(prefix)]
                if inside and not any(name.startswith(prefix + kernel) for name in inside):
                    paths.add(path)
    return paths
