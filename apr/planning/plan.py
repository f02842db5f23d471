"""Choosing each tensor's type, and the lazy step that gives it that type."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from apr.checkpoints.quantization_config import refuse_foreign_scheme
from apr.conversion.report import TensorReport
from apr.conversion.summary import some
from apr.dtypes import DTYPES, KERNEL_FLOATS, find_dtype, float_dtype
from apr.errors import QuantizationError
from apr.planning.globs import Globs
from apr.planning.recipes import find_recipe, mix
from apr.tensors.options import SaveOptions, mapping_option
from apr.tensors.recoded import recoded
from apr.tensors.source import Source, Tensor
from apr.tensors.target import Target

KEEP = "keep"
_LEFT_BY_RECIPE = "the recipe leaves it, as llama-quantize does"
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}  # llama-quantize's


class Choice(NamedTuple):
    dtype: str
    reason: str | None = None
    wanted: str | None = None


class Planner:
    """The options that decide types, checked once. Without `mixes`, no tensor is known by its role."""

    def __init__(self, options: SaveOptions, *, mixes: bool = True) -> None:
        self.mixes = mixes
        quantize, dtype, exact = options.get("quantize"), options.get("dtype"), options.get("exact") or ()
        self.recipe = None if quantize is None else find_recipe(quantize)
        self.cast = None if dtype is None else float_dtype(dtype).name
        self.exact = Globs([exact] if isinstance(exact, str) else exact)
        self.overrides = parse_overrides(options)
        self.overriding = Globs(self.overrides)
        self.pure = bool(options.get("pure"))
        self.strict = bool(options.get("strict"))
        self.imatrix = options.get("imatrix")
        if self.imatrix is not None and not (self.recipe or self.overrides):
            raise ValueError("imatrix guides quantizing, so it needs quantize")

    def mark_exact(self, source: Source) -> Source:
        """Mark what the `exact` globs name, and note each tensor's name before a target changes it."""
        tensors = source.tensors
        marked = {tensors[name].alias or name for name in tensors if self.exact.first_match([name])}
        return replace(
            source,
            tensors={
                name: tensor._replace(
                    exact=tensor.exact or (tensor.alias or name) in marked, former_name=name
                )
                for name, tensor in tensors.items()
            },
        )

    def plan(self, source: Source, target: Target) -> tuple[Source, list[TensorReport]]:
        """The source in its new types, and a row for each tensor."""
        names = _names_by_owner(source.tensors)
        choices = self._choose_all(source, names)
        notes = list(source.notes)
        importance: Mapping[str, bytes] = {}
        if self.imatrix is not None:
            from apr.planning.importance import read_importance

            importance = read_importance(os.fspath(self.imatrix), source)

        tensors: dict[str, Tensor] = {}
        reports = []
        for name, old in source.tensors.items():
            choice = choices[old.alias or name]
            if old.alias is None:
                dtype = target.stored_type(name, old, choice.dtype)
                if dtype != choice.dtype and choice.dtype in DTYPES and DTYPES[choice.dtype].quantized:
                    wanted = choice.wanted or (choice.dtype if self.recipe else None)
                    choice = choices[name] = Choice(
                        dtype, f"{target.name} cannot hold {choice.dtype}", wanted
                    )
                weights = importance.get(name) if _takes_importance(dtype) else None
                new = recoded(old, dtype, f"{source.name}: tensor {name!r}", weights)
            else:
                new = tensors[old.alias]._replace(alias=old.alias)
            tensors[name] = new
            alias = old.alias if target.keeps_aliases else None
            reports.append(
                TensorReport(
                    name, old.shape, old.dtype, new.dtype, new.data.size, alias, choice.wanted, choice.reason
                )
            )

        changed = [row for row in reports if row.dtype != row.source_dtype and not row.alias]
        unguided = [
            row.name for row in changed if _takes_importance(row.dtype) and row.name not in importance
        ]
        if self.imatrix is not None and unguided:
            notes.append(f"the importance matrix has no entry for {some(unguided)}")
        return replace(source, tensors=tensors, notes=notes), reports

    def _choose_all(self, source: Source, names: Mapping[str, list[str]]) -> dict[str, Choice]:
        globs = {owner: self.overriding.first_match(known_as) for owner, known_as in names.items()}
        overrides = {owner: self.overrides[glob] for owner, glob in globs.items() if glob is not None}
        mixed = None
        if self.recipe and self.mixes:
            guided = self.imatrix is not None
            mixed = mix(source, self.recipe, pure=self.pure, with_importance=guided, overridden=overrides)
        choices = {}
        for owner in names:
            wanted = mixed[owner] if mixed else self.recipe and self.recipe.base
            choice = choices[owner] = self._choose(source.tensors[owner], overrides.get(owner, wanted))
            if self.strict and choice.wanted:
                raise QuantizationError(
                    f"{source.name}: tensor {owner!r} would be {choice.dtype}, since {choice.reason}; "
                    "give it a type of its own, or do without strict"
                )
        changes = {(source.tensors[owner].dtype, choice.dtype) for owner, choice in choices.items()}
        if self.recipe or any(
            new != old and (old.startswith("F8") or DTYPES[new].quantized) for old, new in changes
        ):
            refuse_foreign_scheme(source)
        return choices

    def _choose(self, tensor: Tensor, wanted: str | None) -> Choice:
        stored = DTYPES.get(tensor.dtype)
        asked = bool(wanted or self.recipe or self.cast)
        if tensor.exact or wanted == KEEP:
            return Choice(
                tensor.dtype, ("marked exact" if tensor.exact else "kept as asked") if asked else None
            )
        if stored is None or not (stored.floating or stored.quantized):
            return Choice(
                tensor.dtype, ("not floating" if stored else "cannot be decoded") if asked else None
            )
        if wanted in KERNEL_FLOATS:
            return Choice(wanted)
        left = tensor.dtype if stored.quantized and self.recipe else self.cast or tensor.dtype
        if not (wanted or self.recipe):
            return Choice(left)
        if len(tensor.shape) < 2 or not tensor.elements:
            return Choice(left, "fewer than two dimensions" if tensor.elements else "empty")
        if wanted is None:
            return Choice(left, _LEFT_BY_RECIPE)
        if tensor.dtype.startswith("F8"):
            return Choice(tensor.dtype, "fp8 values mean little without their scales")
        for candidate in (wanted, _FALLBACKS.get(wanted)):
            if candidate and DTYPES[candidate].fits(tensor.shape):
                left = candidate
                break
        if left == wanted:
            return Choice(wanted)
        reason = f"rows of {tensor.shape[-1]} do not hold {wanted}'s blocks of {DTYPES[wanted].block_length}"
        return Choice(left, reason, wanted)

    def warnings(self, rows: Sequence[TensorReport]) -> list[str]:
        """Of all that has been planned."""
        changed = [row for row in rows if row.dtype != row.source_dtype and not row.alias]
        again = [row.name for row in changed if row.quantized and DTYPES[row.source_dtype].quantized]
        warnings = (
            [f"already quantized, so quantizing again adds to the error: {some(again)}"] if again else []
        )
        left = [row for row in rows if row.reason == _LEFT_BY_RECIPE]
        if 2 * sum(row.weights for row in left) > sum(row.weights for row in rows):
            warnings.append(
                f"most weights stay unquantized, since the recipe leaves {some([row.name for row in left])}; "
                "--tensor-type gives them a type"
            )
        unmatched = (*self.overriding.unmatched(), *self.exact.unmatched())
        return [*warnings, *(f"the pattern {glob!r} matches no tensor" for glob in unmatched)]


def parse_overrides(options: SaveOptions) -> dict[str, str]:
    """`tensor_types`, with each type under its proper name."""
    return {glob: _override(name) for glob, name in mapping_option(options, "tensor_types").items()}


def _override(name: str) -> str:
    if isinstance(name, str) and name.lower() == KEEP:
        return KEEP
    dtype = find_dtype(str(name))
    if dtype is None or not (dtype.encodable or dtype.name in KERNEL_FLOATS):
        choices = [*(each.name for each in DTYPES.values() if each.encodable), *KERNEL_FLOATS, KEEP]
        raise ValueError(f"a tensor's type must be one of {', '.join(choices).lower()}, not {name!r}")
    return dtype.name


def _names_by_owner(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each tensor with bytes of its own, every name by which a glob may reach it."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        names[tensor.alias or name] += [name, tensor.former_name or name]
    return names


def _takes_importance(dtype: str) -> bool:
    return dtype in DTYPES and DTYPES[dtype].encodable and dtype != "Q8_0"
