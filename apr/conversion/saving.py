"""Writing a model that the caller holds: arrays, a Reader, an estimator, a dataclass or bytes."""

import dataclasses
import os
import sys
from collections.abc import Mapping

from apr.conversion.convert import convert
from apr.conversion.report import Report, warn_caller
from apr.conversion.request import check_request
from apr.conversion.targets import format_of
from apr.storage.base import Bytes
from apr.storage.sinks import Sink
from apr.storage.urls import path_or_url
from apr.tensors.arrays import tensors_of
from apr.tensors.options import Path, SaveOptions
from apr.tensors.reader import Reader
from apr.tensors.source import Source


def save_model(model: object, path: Path, options: SaveOptions) -> Report:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the model, then a path, but the path is a {type(path).__name__}")
    destination = path_or_url(path)
    return write_model(model, destination, format_of(destination, lenient=True), options)


def write_model(model: object, destination: str | Sink, kind: str, options: SaveOptions) -> Report:
    if is_estimator(model):
        from apr.estimators.sources import source_of_estimator

        source, options = source_of_estimator(model, options)
    else:
        source = source_of(model)
    return convert_and_warn(source, destination, kind, options)


def is_estimator(model: object) -> bool:
    """Tell without importing scikit-learn, which whoever holds an estimator has done."""
    base = sys.modules.get("sklearn.base")
    return base is not None and isinstance(model, base.BaseEstimator)


def source_of(model: object) -> Source:
    if isinstance(model, Reader):
        return model._open_source()
    if isinstance(model, Mapping):
        return Source(name="<arrays>", format="memory", tensors=tensors_of(model))
    if isinstance(model, Bytes) or (dataclasses.is_dataclass(model) and not isinstance(model, type)):
        from apr.container.value import source_of_value

        return source_of_value(model)
    raise TypeError(
        f"a model is a mapping of names to arrays, an estimator, a dataclass or bytes, "
        f"not {type(model).__name__}"
    )


def convert_and_warn(source: Source, destination: str | Sink, kind: str, options: SaveOptions) -> Report:
    report = convert(check_request(source, destination, kind, options))
    warn_caller(report.warnings)
    return report
