"""Whether a conversion unpacks a quantized checkpoint, and into which types."""

from apr.checkpoints import unpack
from apr.planning.policy import Policy
from apr.tensors.source import Source


def unpack_for(source: Source, policy: Policy) -> Source:
    """A conversion that names no type copies the checkpoint as it is."""
    return unpack(source) if policy.retypes else source
