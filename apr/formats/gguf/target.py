"""GGUF as the target of a conversion."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from apr.architectures.rules import EMBEDDING
from apr.constants import ModelType
from apr.errors import UnsupportedError, located
from apr.formats.gguf.header import KEYS_FILE, lay_out, read_keys
from apr.formats.gguf.metadata import RETYPED, with_metadata
from apr.formats.gguf.types import BY_NAME
from apr.formats.gguf.values import Keys, Kind, typed
from apr.formats.huggingface.config import CONFIG, Files
from apr.planning.recipes import RECIPES, find_recipe, is_quantizable
from apr.tensors.source import Source, Tensor
from apr.tensors.target import FlatTarget, Part

_ARCHITECTURE = "general.architecture"
_LONGEST_NAME, _MOST_DIMENSIONS = 63, 4
_SHORTEST_BLOCK = 32
_QUANTIZATION_VERSION = 2
_FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32} | {name: recipe.file_type for name, recipe in RECIPES.items()}


class GgufTarget(FlatTarget):
    """Takes a model that came from GGUF, a Hugging Face model, or bare tensors."""

    name = "GGUF"
    holds = frozenset({"quantize", "tensor_types", "imatrix", "files"})

    _keys: Keys
    _came_as: Mapping[str, str]  # the types in the GGUF that the model came from, if it still has them

    def prepare(self, source: Source) -> Source:
        files, notes = Files(source.files), list(source.notes)
        tensors, metadata = source.tensors, source.metadata
        self._keys, self._came_as = {}, {}
        with located(source.name):
            if KEYS_FILE in files.paths and (CONFIG not in files.paths or EMBEDDING in tensors):
                self._keys = read_keys(source.files[KEYS_FILE])
                if RETYPED not in metadata.custom:
                    self._came_as = {name: tensor.dtype for name, tensor in tensors.items()}
                files.used.add(KEYS_FILE)
            elif CONFIG in files.paths:
                from apr.mapping.export import export_model

                may_decode = bool(self.options.get("dtype") or self.options.get("quantize"))
                self._keys, tensors = export_model(source, files, notes, may_decode=may_decode)
                # safetensors names its framework, which says nothing of this file.
                custom = {
                    key: value for key, value in metadata.custom.items() if (key, value) != ("format", "pt")
                }
                metadata = replace(metadata, custom=custom)
            else:
                _check_bare(tensors)
                notes.append(f"without a {CONFIG} this is a generic GGUF file, which llama.cpp will not run")
            self._keys = with_metadata(self._keys, metadata)
        if metadata.model_card is not None:
            files.used.add("README.md")
        if unused := [path for path in files.paths if path not in files.used]:
            notes.append(f"GGUF holds no attached files, so it leaves out {', '.join(unused)}")
        if source.model_type != ModelType.CUSTOM or source.quality_score:
            notes.append("GGUF has no place for a model type or a quality score; a streamed .apr file has")
        return replace(source, tensors=tensors, files={}, notes=notes)

    def stored_type(self, name: str, tensor: Tensor, chosen: str) -> str:
        if chosen not in BY_NAME:
            raise UnsupportedError(f"tensor {name!r}: GGUF has no type {chosen}; cast it, or leave it out")
        runs = _ARCHITECTURE in self._keys
        if not runs or not BY_NAME[chosen].floating or self._has_own_type(name, tensor):
            return chosen
        if tensor.exact and chosen == "F64" and not self._came_as:
            raise UnsupportedError(f"tensor {name!r} is marked exact, but llama.cpp cannot run F64 weights")
        # llama.cpp computes with the small tensors as they are, and most of its operations need F32.
        if len(tensor.shape) < 2 or not is_quantizable(name):
            return tensor.dtype if self._came_as else "F32"
        unfit = self.options.get("quantize") and tensor.shape[-1] % _SHORTEST_BLOCK
        if unfit and not tensor.exact and not self.options.get("dtype"):
            return "F16"
        return "F32" if chosen == "F64" and not self._came_as else chosen

    def _has_own_type(self, name: str, tensor: Tensor) -> bool:
        """Whether the caller chose a matrix's type. Vectors must be F32 whatever a glob says."""
        globs = self.options.get("tensor_types") or ()
        return is_quantizable(name) and any(
            fnmatchcase(known_as, glob) for glob in globs for known_as in (name, tensor.former_name or name)
        )

    def parts(self, source: Source) -> Sequence[Part]:
        keys, tensors = dict(self._keys), source.tensors
        for name, tensor in tensors.items():
            self.stored_type(name, tensor, tensor.dtype)
        recipe, imatrix = self.options.get("quantize"), self.options.get("imatrix")
        quantized = any(BY_NAME[tensor.dtype].quantized for tensor in tensors.values())
        changed = self._came_as != {name: tensor.dtype for name, tensor in tensors.items()}
        if changed:
            keys = {name: keys[name] for name in keys if not name.startswith("quantize.imatrix.")}
        if changed and (quantized or _ARCHITECTURE in keys):
            keys["general.quantization_version"] = typed(Kind.U32, _QUANTIZATION_VERSION)
            label = find_recipe(recipe).name if recipe else _describe(tensors)
            if label in _FILE_TYPES:
                keys["general.file_type"] = typed(Kind.U32, _FILE_TYPES[label])
        if changed and imatrix:
            from apr.planning.importance import provenance

            keys |= provenance(os.fspath(imatrix))
        with located(source.name):
            return lay_out(keys, tensors)


def _check_bare(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if len(name.encode()) > _LONGEST_NAME or len(tensor.shape) > _MOST_DIMENSIONS:
            raise UnsupportedError(
                f"tensor {name!r}: GGUF allows names of {_LONGEST_NAME} bytes and {_MOST_DIMENSIONS} "
                f"dimensions, found {len(name.encode())} and {len(tensor.shape)}; rename or reshape it"
            )


def _describe(tensors: Mapping[str, Tensor]) -> str:
    """The recipe or type that best names a mix whose making is not known."""
    shares: Counter[str] = Counter()
    for tensor in tensors.values():
        shares[tensor.dtype] += tensor.elements
    in_layers = {tensor.dtype for name, tensor in tensors.items() if name.startswith("blk.")}
    for base in ("Q4_K", "Q5_K"):
        if base in shares:
            return f"{base}_M" if in_layers & {"Q6_K", "Q8_0"} else f"{base}_S"
    return max(in_layers or shares, key=lambda dtype: (shares[dtype], dtype), default="F32")
