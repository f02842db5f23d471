"""Typed metadata, model cards and auxiliary data."""

from typing import TYPE_CHECKING

from apr.metadata.card import ModelCard, TrainingDataInfo
from apr.metadata.core import Metadata
from apr.metadata.provenance import (
    DistillationInfo,
    DistillationParams,
    DistillMethod,
    LayerMapping,
    LicenseInfo,
    LicenseTier,
    TeacherProvenance,
    TrainingInfo,
)

if TYPE_CHECKING:
    from apr.metadata.auxiliary import (
        Architecture,
        AudioConfig,
        Auxiliary,
        BpeMerges,
        ImageConfig,
        Labels,
        MelFilterbank,
        ModelIdentity,
        SpecialTokens,
        TokenizerConfig,
        Vocabulary,
    )

__all__ = [
    "Architecture",
    "AudioConfig",
    "Auxiliary",
    "BpeMerges",
    "DistillMethod",
    "DistillationInfo",
    "DistillationParams",
    "ImageConfig",
    "Labels",
    "LayerMapping",
    "LicenseInfo",
    "LicenseTier",
    "MelFilterbank",
    "Metadata",
    "ModelCard",
    "ModelIdentity",
    "SpecialTokens",
    "TeacherProvenance",
    "TokenizerConfig",
    "TrainingDataInfo",
    "TrainingInfo",
    "Vocabulary",
]


if not TYPE_CHECKING:

    def __getattr__(name):
        # Auxiliary data needs NumPy, which a conversion between files does without.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from apr.metadata import auxiliary

        return getattr(auxiliary, name)

    def __dir__():
        return __all__
