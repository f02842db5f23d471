"""What a release is asked to hold, checked before the source is opened."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import msgspec

from apr.byte_sizes import parse_size
from apr.conversion.adapters import parse_lora
from apr.errors import UsageError
from apr.planning.effort import NORMAL, Calibration
from apr.planning.recipes import find_recipe, needs_importance
from apr.planning.target_size import TargetSize
from apr.releases.digests import text_digest
from apr.releases.names import ChosenName, without_folders
from apr.releases.record import Text
from apr.security.keys import Protection, SigningKey
from apr.tensors.options import CalibrationTexts, Lora, Path, SaveOptions, WriteOptions
from apr.tensors.roles import Role

FORMATS = ("gguf", "apr")


class TextSample(NamedTuple):
    """A text to measure on, or None for the model's own, and the most tokens to take from it."""

    text: Path | list[str] | None
    tokens: int | None
    record: Text

    @classmethod
    def of(cls, text: Path | Iterable[str] | None, tokens: int | None) -> "TextSample":
        held = text if text is None or isinstance(text, str | os.PathLike) else list(text)
        return cls(held, tokens, _described([] if held is None else [held], tokens, own=held is None))


def _described(texts: Sequence[Path | Sequence[str]], tokens: int | None, *, own: bool) -> Text:
    """Describe texts for the record: by their names alone, since their folders are private."""
    names = [os.path.basename(os.path.abspath(text)) for text in texts if isinstance(text, str | os.PathLike)]
    first, *others = names or [""]
    return Text(first or None, tokens, " ".join(map(text_digest, texts)), own=own, others=tuple(others))


class ReleaseSettings:
    """The arguments of `apr.release`, checked."""

    def __init__(
        self,
        *,
        quantize: str | Iterable[str] | None,
        target_size: int | str | Iterable[int | str] | None,
        calibration: CalibrationTexts | None,
        calibration_tokens: int | None,
        text: Path | Iterable[str] | None,
        tokens: int | None,
        format: str,
        shard_size: int | str | None,
        sign: SigningKey | Path | None,
        sync: bool,
        force: bool = False,
        effort: str | None = None,
        device: str | None = None,
        imatrix: Path | None = None,
        lora: Lora | None = None,
        name: str | None = None,
        max_kl: float | None = None,
    ) -> None:
        self.format = str(format).lower()
        if self.format not in FORMATS:
            raise UsageError(f"format must be gguf or apr, not {format!r}")
        # The options that guide the rounding: those of calibration, or an importance matrix.
        self.guide: SaveOptions = {
            "calibration_tokens": calibration_tokens,
            "effort": effort,
            "imatrix": imatrix,
        }
        asked = Calibration.of(self.guide | {"calibration": calibration})
        self.is_guided = bool(asked) or imatrix is not None
        # Each model's options, by the label that ends its file's name. With none, the model's size decides.
        self.rungs = dict(recipe_rung(each, guided=self.is_guided) for each in _listed(quantize))
        for size in map(TargetSize.of, _listed(target_size)):
            self.rungs[size.label] = {"target_size": size.label}
        if shard_size is not None:
            parse_size(shard_size)
        self.calibration: Text | None = None
        if asked:
            self.guide["calibration"] = calibration
            described = _described(asked.texts, calibration_tokens, own=asked.own)
            named = None if asked.effort is NORMAL else asked.effort.name
            self.calibration = msgspec.structs.replace(described, effort=named)
        self.imatrix = None if imatrix is None else _described([imatrix], None, own=False)
        self.lora, self.name = parse_lora(lora), None if name is None else ChosenName.of(name)
        self.adapters = tuple(without_folders(path) + ("" if x == 1 else f":{x:g}") for path, x in self.lora)
        self.max_kl = max_kl
        self.asks_to_measure = text is not None or tokens is not None
        measures = self.asks_to_measure or max_kl is not None or (asked and asked.own)
        self.evaluation = TextSample.of(text, tokens) if measures else None
        self.signer = Protection.of(sign, None, None).signer
        self.shard_size, self.sync, self.force, self.device = shard_size, sync, force, device

    @property
    def file_signer(self) -> SigningKey | None:
        """The key that signs each model itself. GGUF has no place for a signature."""
        return self.signer if self.format == "apr" else None

    def file_options(self, executor: Executor | None) -> SaveOptions:
        """Return the options that all files share. A cluster must split no file that is not to be split."""
        WriteOptions.of({"executor": executor})
        options: SaveOptions = {"shard_size": self.shard_size, "sync": self.sync, "lora": self.lora or None}
        options["sign"] = self.file_signer
        if self.shard_size:
            options["executor"] = executor
        elif executor and self.format == "gguf":
            options |= {"executor": executor, "shard_size": 1 << 62}
        return options


def _listed(option: str | int | Iterable[str | int] | None) -> list[str]:
    items = [option] if isinstance(option, str | int) else option or ()
    return [part.strip() for item in items for part in str(item).split(",") if part.strip()]


def recipe_rung(name: str, *, guided: bool) -> tuple[str, SaveOptions]:
    recipe = find_recipe(name)
    if recipe is None:
        raise UsageError("copy names no type; for an unquantized file, give f32, f16 or bf16")
    if not guided and needs_importance(recipe.base, Role.FFN_DOWN, recipe):
        raise UsageError(f"{recipe.name} loses too much without calibration; add --calibrate or --imatrix")
    return recipe.name, {"quantize": recipe.name.lower()}
