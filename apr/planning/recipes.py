"""llama-quantize's recipes: the type of each tensor of a language model, by its role and its layer."""

import re
from collections.abc import Container
from typing import NamedTuple

from apr.tensors.source import Source


class Recipe(NamedTuple):
    """A whole model's quantization. `file_type` is its number in GGUF's `general.file_type`."""

    name: str
    base: str
    file_type: int


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("Q4_0", "Q4_0", 2),
        Recipe("Q4_1", "Q4_1", 3),
        Recipe("Q5_0", "Q5_0", 8),
        Recipe("Q5_1", "Q5_1", 9),
        Recipe("Q8_0", "Q8_0", 7),
        Recipe("Q4_K_S", "Q4_K", 14),
        Recipe("Q4_K_M", "Q4_K", 15),
        Recipe("Q5_K_S", "Q5_K", 16),
        Recipe("Q5_K_M", "Q5_K", 17),
        Recipe("Q6_K", "Q6_K", 18),
    )
}

# Each role under its GGUF name, and then under the names that Hugging Face's decoders give it.
_BODY = r"(?:(?:model|language_model|transformer|gpt_neox)\.)*"
_LAYER = _BODY + r"(?:blk|layers|h)\.(\d{1,9})\."
_EMBEDDING = _BODY + r"(?:token_embd|embed_tokens|wte|embed_in|word_embeddings)\.weight"
_OUTPUT = _BODY + r"(?:output|lm_head|embed_out)\.weight"
_VALUE = _LAYER + (
    r"(?:attn_(?:v|qkv|kv_b)|self_attn\.(?:v_proj|qkv_proj|kv_b_proj)|attn\.c_attn|\w+\.query_key_value)\.weight"
)
_KEY = _LAYER + r"(?:attn_k|self_attn\.k_proj)\.weight"
_ATTENDED = _LAYER + r"(?:attn_output|self_attn\.o_proj)\.weight"
_DOWN = (
    _LAYER
    + r"(?:ffn_down\w*|mlp\.(?:[\w.]*down_proj|c_proj|fc2|dense_4h_to_h)|\w+\.experts\.\d+\.w2)\.weight"
)
_NEVER = (
    r"(?:norm|position_embd|wpe|embed_positions|token_types|ffn_gate_inp|mlp\.gate|moe\.gate|router|conv1d\w*"
    r"|shortconv\.conv|rope_freqs|attn_rel_b|time_mix_(?:first|[wvag]\d|decay_w\d|lerp_fused))\.weight$"
    r"|altup|laurel|per_layer_model_proj|\.patch_embd|\.patch_merger"
)

_LAYERS_OF_70B = 80
_EXPERTS_OF_MIXTRAL = 8


def find_recipe(name: str) -> Recipe:
    """The recipe called `name`, in any letter case. As in llama-quantize, Q4_K means Q4_K_M."""
    key = str(name).upper()
    recipe = RECIPES.get(key) or RECIPES.get(f"{key}_M")
    if recipe is None:
        raise ValueError(f"quantize must be one of {', '.join(RECIPES).lower()}, not {name!r}")
    return recipe


def is_quantizable(name: str) -> bool:
    """Whether llama-quantize would quantize a language model's matrix of this name."""
    # transformers keeps a layer's experts in one tensor, with no suffix.
    return bool(re.search(r"(?:weight|\.experts\.\w*proj)$", name)) and not re.search(_NEVER, name)


def mix(
    source: Source, recipe: Recipe, *, pure: bool, with_importance: bool, overridden: Container[str]
) -> dict[str, str | None] | None:
    """Each tensor's type before any fallback, or None for a tensor that is never quantized.

    The result is None if the source is not recognised as a language model.
    """
    names = list(source.tensors)
    embeddings = [name for name in names if re.fullmatch(_EMBEDDING, name)]
    layer_numbers = {int(found[1]) for name in names if (found := re.match(_LAYER, name))}
    if not embeddings or not layer_numbers:
        return None
    types = {name: recipe.base if is_quantizable(name) else None for name in names}
    if pure:
        return types

    outputs = [name for name in names if re.fullmatch(_OUTPUT, name)] or embeddings
    stored = {source.tensors[name].alias or name for name in outputs}
    for name, tensor in source.tensors.items():
        if (tensor.alias or name) in stored:
            types[name] = "Q8_0" if recipe.base == "Q8_0" else "Q6_K"

    # llama.cpp counts the tensors that reach a rule, so one with a type of its own shifts the later ones.
    values, layers = _by_layer(names, _VALUE), max(layer_numbers) + 1
    large = layers == _LAYERS_OF_70B and (_is_qwen2(names) or _shares_values(source, embeddings[0]))
    for index, name in enumerate(name for name, _ in values if name not in overridden):
        types[name] = _value_type(recipe, index, len(values), large=large)
    downs = _by_layer(names, _DOWN)
    experts = any("exp" in name for name, _ in downs)  # A layer then has several, so counting will not do.
    for index, (name, layer) in enumerate(down for down in downs if down[0] not in overridden):
        types[name] = _down_type(recipe, layer if experts else index, layers, with_importance=with_importance)
    if experts and _expert_count(source, downs) == _EXPERTS_OF_MIXTRAL:
        types |= {name: "Q8_0" for name, _ in values + _by_layer(names, _KEY)}
        if recipe.base == "Q4_K":
            types |= {name: "Q5_K" for name, _ in _by_layer(names, _ATTENDED)}
    return types


def _expert_count(source: Source, downs: list[tuple[str, int]]) -> int:
    """GGUF stacks a layer's experts in one tensor, and Hugging Face gives each its own."""
    shapes = (source.tensors[name].shape for name, _ in downs)
    numbers = {found[1] for name, _ in downs if (found := re.search(r"experts\.(\d+)", name))}
    return next((shape[0] for shape in shapes if len(shape) == 3), len(numbers))


def _by_layer(names: list[str], role: str) -> list[tuple[str, int]]:
    found = [(name, int(match[1])) for name in names if (match := re.fullmatch(role, name))]
    return sorted(found, key=lambda pair: pair[1])


def _is_qwen2(names: list[str]) -> bool:
    """Its keys have biases, and its attention's output has none."""
    biased = [name.removesuffix("bias") + "weight" for name in names if name.endswith(".bias")]
    return bool(_by_layer(biased, _KEY)) and not _by_layer(biased, _ATTENDED)


def _shares_values(source: Source, embedding: str) -> bool:
    """Whether several heads share each key and value, which makes those tensors small and telling."""
    width = source.tensors[embedding].shape[-1:]
    return any(source.tensors[name].shape[:1] < width for name, _ in _by_layer(list(source.tensors), _KEY))


def _favoured(index: int, count: int) -> bool:
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _value_type(recipe: Recipe, index: int, count: int, *, large: bool) -> str:
    if recipe.name.endswith("_M") and _favoured(index, count):
        return "Q6_K"
    if recipe.base == "Q4_K" and (large or (recipe.name == "Q4_K_S" and index < 4)):
        return "Q5_K"
    return recipe.base


def _down_type(recipe: Recipe, index: int, count: int, *, with_importance: bool) -> str:
    if recipe.name.endswith("_M") and _favoured(index, count):
        return "Q6_K"
    if index >= count // 8:
        return recipe.base
    early = {"Q4_K_S": "Q5_K"} | ({"Q4_0": "Q4_1", "Q5_0": "Q5_1"} if with_importance else {})
    return early.get(recipe.name, recipe.base)
