"""Keeping the lowest types from layers for multi-token prediction, which llama-imatrix does not measure."""

from apr.planning.plan import Plan
from apr.planning.policy import Importance, Policy
from apr.planning.recipes import needs_importance
from apr.tensors.source import Source

_SAFE_TYPE = "Q4_K"  # Its blocks are as long as those of all the lowest types.
_REASON = "the importance matrix leaves out this part of the layer for multi-token prediction"


def spare_prediction_layers(source: Source, plan: Plan, policy: Policy, importance: Importance) -> Plan:
    """Give a type that needs no importance to each tensor of such a layer that lacks it."""
    tensors = source.tensors
    names = {
        name: tensor.counterpart.name if tensor.counterpart else name for name, tensor in tensors.items()
    }
    layers = tuple(f"{name.partition('.nextn.')[0]}." for name in names.values() if ".nextn." in name)
    spared = dict(plan)
    for name, tensor in tensors.items():
        choice = plan[name]
        lacks = name not in importance.vectors and needs_importance(choice.dtype, tensor.role, policy.recipe)
        if lacks and choice.dtype != tensor.dtype and names[name].startswith(layers):
            spared[name] = choice._replace(dtype=_SAFE_TYPE, reason=_REASON, wanted=choice.dtype)
    return spared
