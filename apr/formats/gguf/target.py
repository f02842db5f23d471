"""GGUF as the target of a conversion. The map stage has attached the keys."""

from collections.abc import Sequence

from apr.constants import GGUF_KEYS_FILE, ModelType
from apr.dtypes import GGML_TYPES
from apr.errors import located
from apr.formats.gguf.header import lay_out, read_keys
from apr.formats.gguf.metadata import RETYPED
from apr.tensors.options import KEEP
from apr.tensors.source import Source
from apr.tensors.target import FlatTarget, Naming, Part, Storable


class GgufTarget(FlatTarget):
    name = "GGUF"
    holds = frozenset({"quantize", "tensor_types", "imatrix", "files"})
    naming = Naming.GGUF
    types = Storable(GGML_TYPES.__contains__, name, "has no type {dtype}")

    def prepare(self, source: Source) -> Source:
        if source.model_type != ModelType.CUSTOM or source.quality_score:
            return source.noting(
                "GGUF has no place for a model type or a quality score; a streamed .apr file has"
            )
        return source

    def storable(self, source: Source) -> Storable:
        if "general.architecture" not in read_keys(source.files[GGUF_KEYS_FILE]):
            return self.types
        if RETYPED not in source.metadata.custom:  # It ran with the types that it has.
            return self.types._replace(small_tensors=KEEP, unfit_matrices="F16")
        # llama.cpp computes with the small tensors as they are, and most of its operations need F32.
        return Storable(
            (GGML_TYPES.keys() - {"F64"}).__contains__,
            "llama.cpp",
            "cannot run {dtype} weights",
            decodes={"F64"},
            small_tensors="F32",
            unfit_matrices="F16",
        )

    def parts(self, source: Source) -> Sequence[Part]:
        with located(source.name):
            return lay_out(read_keys(source.files[GGUF_KEYS_FILE]), source.tensors)
