"""Typed metadata, model cards and auxiliary data."""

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

__all__ = [
    "DistillMethod",
    "DistillationInfo",
    "DistillationParams",
    "LayerMapping",
    "LicenseInfo",
    "LicenseTier",
    "Metadata",
    "ModelCard",
    "TeacherProvenance",
    "TrainingDataInfo",
    "TrainingInfo",
]
