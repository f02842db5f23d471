"""The role that goes with each of GGUF's standard tensor names."""

import re

from apr.tensors.roles import Role
from apr.tensors.source import Tensor

_ELEMENTWISE = re.compile(
    r"(?:norm|token_types|conv1d\w*|shortconv\.conv|rope_freqs|attn_rel_b"
    r"|time_mix_(?:first|[wvag]\d|decay_w\d|lerp_fused))\.weight$"
    r"|altup|laurel|per_layer_model_proj|\.patch_embd|\.patch_merger"
)

# The first pattern that is found in a name gives its role.
_ROLES = [
    (re.compile(pattern), role)
    for pattern, role in (
        (r"^output\.weight$", Role.OUTPUT),
        (r"^token_embd\.weight$", Role.EMBEDDING),
        (r"position_embd\.weight$", Role.POSITION_EMBEDDING),
        (r"ffn_gate_inp\.weight", Role.ROUTER),
        (r"attn_(v|qkv|kv_b)\.weight", Role.VALUE),
        (r"attn_k\.weight", Role.KEY),
        (r"attn_q\.weight", Role.QUERY),
        (r"attn_output\.weight", Role.ATTENTION_OUTPUT),
        (r"ffn_up", Role.FFN_UP),
        (r"ffn_gate", Role.FFN_GATE),
        (r"ffn_down", Role.FFN_DOWN),
    )
]
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def with_role(tensor: Tensor, gguf_name: str, architecture: str) -> Tensor:
    """The tensor with the role and the layer that its name in GGUF implies."""
    layer = _LAYER.match(gguf_name)
    return tensor._replace(
        role=_role(gguf_name), layer=int(layer[1]) if layer else None, is_expert="_exps." in gguf_name
    )


def _role(name: str) -> Role:
    if not name.endswith("weight") or _ELEMENTWISE.search(name):
        return Role.ELEMENTWISE
    return next((role for pattern, role in _ROLES if pattern.search(name)), Role.MATRIX)
