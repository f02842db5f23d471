"""What a model needs beside its weights, each kind as a class that checks itself."""

from apr.metadata.auxiliary.base import Auxiliary
from apr.metadata.auxiliary.settings import (
    Architecture,
    AudioConfig,
    ImageConfig,
    ModelIdentity,
    TokenizerConfig,
)
from apr.metadata.auxiliary.tables import BpeMerges, Labels, MelFilterbank, SpecialTokens, Vocabulary

__all__ = [
    "Architecture",
    "AudioConfig",
    "Auxiliary",
    "BpeMerges",
    "ImageConfig",
    "Labels",
    "MelFilterbank",
    "ModelIdentity",
    "SpecialTokens",
    "TokenizerConfig",
    "Vocabulary",
]
