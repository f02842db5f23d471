"""Applying a recipe to a model whose tensors have roles."""

from collections import defaultdict
from collections.abc import Container, Mapping

from apr.planning.conditions import Place
from apr.planning.recipes import Recipe
from apr.tensors.roles import Hyperparameters, Role
from apr.tensors.source import Tensor

# The layer counts by which llama.cpp recognises a model of 70 billion weights.
_LAYERS_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def mix(
    tensors: Mapping[str, Tensor],
    model: Hyperparameters,
    recipe: Recipe,
    *,
    pure: bool,
    has_importance: bool,
    overridden: Container[str],
) -> dict[str, str | None]:
    """Each tensor's type before any fallback, or None for a tensor that recipes do not quantize."""
    types = {name: recipe.base if tensor.role.quantizable else None for name, tensor in tensors.items()}
    if pure:
        return types
    by_role: dict[Role, list[str]] = defaultdict(list)
    for name in sorted(tensors, key=lambda name: (tensors[name].layer or 0, name)):
        by_role[tensors[name].role].append(name)

    for role, names in by_role.items():
        total = len(names) if role is Role.VALUE else model.layers
        # llama.cpp counts the tensors that reach a rule, so one with a type of its own shifts the later ones.
        for position, name in enumerate(name for name in names if name not in overridden):
            if model.experts > 1 and role is not Role.VALUE:
                position = tensors[name].layer or 0  # A layer has several such tensors.
            place = Place(position, total, model, has_importance)
            types[name] = next(
                (rule.dtype for rule in recipe.rules if rule.applies(role, place)), types[name]
            )
    if _is_70b(model):
        types |= {name: "Q5_K" for name in by_role[Role.VALUE] if types[name] in ("Q3_K", "Q4_K")}
    # Without an output matrix of its own, a model uses its token embedding as one.
    for name in by_role[Role.OUTPUT] or by_role[Role.EMBEDDING]:
        types[name] = types[tensors[name].alias or name] = recipe.output
    return types


def _is_70b(model: Hyperparameters) -> bool:
    """Its grouped-query attention makes V small, so more bits for V cost little."""
    if model.architecture == "llama" and (model.heads_per_key == 1 or model.experts == 8):
        return False
    return _LAYERS_OF_70B.get(model.architecture or "") == model.layers
