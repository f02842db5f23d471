"""Where checkpoints keep their first layer for multi-token prediction (DeepSeek-V3 report, section 2.2)."""

from collections.abc import Collection
from typing import NamedTuple


class PredictionLayout(NamedTuple):
    """The names of such a layer's tensors. It mixes its two inputs, and then has an ordinary block."""

    block: str  # the start of the block's names
    embedding_norm: str
    hidden_norm: str
    # There is one for both inputs, or else one for the embedding and one that the hidden streams share.
    projections: tuple[str, ...]


def prediction_layout(names: Collection[str], depth: int) -> PredictionLayout | None:
    """Return the layout of a checkpoint with these tensors and `depth` ordinary layers, if it has one."""
    qwen = "mtp.layers.0.", "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight"
    layouts = [
        PredictionLayout(*qwen, ("mtp.fc.weight",)),
        PredictionLayout(*qwen, ("mtp.fc_embedding.weight", "mtp.fc_hidden.weight")),
    ]
    for name in names:  # DeepSeek and GLM number it after the others.
        if name.endswith(f"layers.{depth}.eh_proj.weight"):
            block = name.removesuffix("eh_proj.weight")
            layouts.append(PredictionLayout(block, f"{block}enorm.weight", f"{block}hnorm.weight", (name,)))
    for layout in layouts:
        if all(name in names for name in (layout.embedding_norm, layout.hidden_norm, *layout.projections)):
            return layout
    return None
