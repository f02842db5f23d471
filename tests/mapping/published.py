"""Edits that give a folder that transformers saved the form of the published checkpoints."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file


def old_config(*dropped, **added):
    """RoPE as transformers 4 spelled it, without the `dropped` settings and with the `added` ones."""

    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        rope = text.pop("rope_parameters")
        rope = rope.get("full_attention", rope)
        text |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        rope["type"] = rope.pop("rope_type")
        text["rope_scaling"] = None if rope["type"] == "default" else rope
        if "gemma" in config["model_type"] or "olmo" in config["model_type"]:
            rope["rope_type"] = rope.pop("type")
        for name in dropped:
            text.pop(name, None)
        text |= added
        (folder / "config.json").write_text(json.dumps(config))

    return edit


def in_turn(*edits):
    def edit(folder):
        for each in edits:
            each(folder)

    return edit


def add_prediction_layer(folder):
    """A third layer, as DeepSeek and GLM have one for multi-token prediction. transformers builds none."""
    weights, generator = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    layer = {
        name.partition("layers.1.")[2]: -values for name, values in weights.items() if "layers.1." in name
    }
    shapes = {"eh_proj": (64, 128), "enorm": 64, "hnorm": 64, "shared_head.norm": 64}
    shapes |= dict.fromkeys(("embed_tokens", "shared_head.head"), weights["model.embed_tokens.weight"].shape)
    layer |= {f"{name}.weight": generator.random(shape, np.float32) for name, shape in shapes.items()}
    weights |= {f"model.layers.2.{name}": values for name, values in layer.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
