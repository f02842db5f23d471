"""Typed metadata, model cards and auxiliary data."""

from apr.lazy import lazy_exports as _lazy_exports

__all__, __getattr__, __dir__ = _lazy_exports(__name__)
