"""llama-quantize's recipes: each has a main type, and rules that give some tensors another."""

from typing import NamedTuple

from apr.planning.conditions import (
    Condition,
    Place,
    first,
    first_eighth,
    mixtral,
    spread,
    weighted,
)
from apr.tensors.roles import Role

VALUE, DOWN, ATTENTION_OUTPUT = Role.VALUE, Role.FFN_DOWN, Role.ATTENTION_OUTPUT


class Rule:
    """Tensors of `role` get `dtype` where all the conditions hold."""

    def __init__(self, role: Role, dtype: str, *conditions: Condition) -> None:
        self.role = role
        self.dtype = dtype
        self._conditions = conditions

    def applies(self, role: Role, place: Place) -> bool:
        return role is self.role and all(holds(place) for holds in self._conditions)


class Recipe(NamedTuple):
    name: str
    base: str
    file_type: int  # its number in GGUF's `general.file_type`
    rules: tuple[Rule, ...] = ()  # the first that applies wins
    output: str = "Q6_K"


def _recipe(name: str, base: str, file_type: int, *rules: Rule, output: str = "Q6_K") -> Recipe:
    # Beside eight experts, the keys and values are too small a part of the file to save on.
    small_attention = (Rule(VALUE, "Q8_0", mixtral), Rule(Role.KEY, "Q8_0", mixtral))
    return Recipe(name, base, file_type, (*small_attention, *rules), output)


_MIXTRAL_OUTPUT = Rule(ATTENTION_OUTPUT, "Q5_K", mixtral)

RECIPES = {
    recipe.name: recipe
    for recipe in (
        _recipe("Q4_0", "Q4_0", 2, Rule(DOWN, "Q4_1", weighted, first_eighth)),
        _recipe("Q4_1", "Q4_1", 3),
        _recipe("Q5_0", "Q5_0", 8, Rule(DOWN, "Q5_1", weighted, first_eighth)),
        _recipe("Q5_1", "Q5_1", 9),
        _recipe("Q8_0", "Q8_0", 7, output="Q8_0"),
        _recipe(
            "Q4_K_S",
            "Q4_K",
            14,
            Rule(VALUE, "Q5_K", first(4)),
            Rule(DOWN, "Q5_K", first_eighth),
            _MIXTRAL_OUTPUT,
        ),
        _recipe(
            "Q4_K_M", "Q4_K", 15, Rule(VALUE, "Q6_K", spread), Rule(DOWN, "Q6_K", spread), _MIXTRAL_OUTPUT
        ),
        _recipe("Q5_K_S", "Q5_K", 16),
        _recipe("Q5_K_M", "Q5_K", 17, Rule(VALUE, "Q6_K", spread), Rule(DOWN, "Q6_K", spread)),
        _recipe("Q6_K", "Q6_K", 18),
    )
}

FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
"""For rows that do not hold a type's blocks: a type with blocks of 32 that is at least as precise."""


def find_recipe(name: str) -> Recipe:
    """The recipe called `name`, in any letter case. As in llama-quantize, Q4_K means Q4_K_M."""
    key = str(name).upper()
    recipe = RECIPES.get(key) or RECIPES.get(f"{key}_M")
    if recipe is None:
        raise ValueError(f"quantize must be one of {', '.join(RECIPES).lower()}, not {name!r}")
    return recipe
