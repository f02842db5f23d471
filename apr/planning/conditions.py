"""The conditions under which a recipe gives a tensor another type than its main one."""

from collections.abc import Callable
from typing import NamedTuple

from apr.tensors.roles import Hyperparameters


class Place(NamedTuple):
    """A tensor is at `position` among the `total` of its role, which is its layer in most models."""

    position: int
    total: int
    model: Hyperparameters
    has_importance: bool


Condition = Callable[[Place], bool]


def first(count: int) -> Condition:
    return lambda place: place.position < count


def first_eighth(place: Place) -> bool:
    return place.position < place.total // 8


def spread(place: Place) -> bool:
    """The first and last eighths of the layers, and every third layer between them."""
    last_eighth = place.position >= 7 * place.total // 8
    return first_eighth(place) or last_eighth or (place.position - place.total // 8) % 3 == 2


def weighted(place: Place) -> bool:
    return place.has_importance


def mixtral(place: Place) -> bool:
    """Any model with exactly eight experts."""
    return place.model.experts == 8
