"""apr inspect"""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import click

from apr.byte_sizes import format_size
from apr.cli.output import say, say_fields, say_json, say_table, shape_text
from apr.cli.reading import Reading, json_flag, reading_flags
from apr.constants import ModelType, model_type_name
from apr.metadata.summary import describe
from apr.tensors.info import ModelInfo

_FILES_SHOWN = 20


@click.command(short_help="Describe a model without reading its tensors.")
@click.argument("path")
@click.option("--tensors", is_flag=True, help="List every tensor.")
@reading_flags
@json_flag
def inspect(path: str, *, tensors: bool, reading: Reading, as_json: bool) -> None:
    """Describe a model of any format. It reads no tensor and needs no key."""
    with closing(reading.open(path, needs_key=False)[0]) as source:
        info = source.info()
    if as_json:
        say_json(info_as_json(info))
        return
    say(info.name)
    say_fields(list(_fields(info)))
    if metadata := describe(info.metadata):
        say()
        say_fields(metadata)
    if tensors:
        say()
        rows = (
            (
                tensor.dtype,
                shape_text(tensor.shape),
                "" if tensor.alias else format_size(tensor.nbytes),
                tensor.name + (f" (alias of {tensor.alias})" if tensor.alias else " (exact)" * tensor.exact),
            )
            for tensor in info.tensors
        )
        say_table(("Type", "Shape", "Size", "Name"), rows, "<>>")


def signature_text(info: ModelInfo) -> str:
    if info.trusted:
        return f"verified, by the trusted key {info.signer}"
    return f"claims the key {info.signer}; pass --trust to check who signed it" if info.signed else "none"


def _fields(info: ModelInfo) -> Iterator[tuple[str, str]]:
    version = " (APRN {}.{})".format(*info.header.version) if info.header else ""
    yield "Format", info.format + version
    yield (
        "Size",
        format_size(info.size) + (f", in a head and {len(info.shards)} shards" if info.shards else ""),
    )
    if info.model_type != ModelType.CUSTOM:
        yield "Model type", model_type_name(info.model_type)
    if info.quality_score:
        yield "Quality score", f"{info.quality_score} of 100"
    if info.tensors:
        own = [tensor for tensor in info.tensors if tensor.alias is None]
        types = ", ".join(
            f"{count:,} {dtype}" for dtype, count in Counter(t.dtype for t in own).most_common()
        )
        aliases = len(info.tensors) - len(own)
        yield "Tensors", types + (f", {aliases} alias{'es' * (aliases > 1)}" if aliases else "")
        bits = 8 * sum(tensor.nbytes for tensor in own) / max(1, info.parameters)
        yield "Weights", f"{info.parameters:,}, at {bits:.2f} bits each"
    if info.files:
        more = f" and {len(info.files) - _FILES_SHOWN:,} more" if len(info.files) > _FILES_SHOWN else ""
        yield "Files", ", ".join(list(info.files)[:_FILES_SHOWN]) + more
    if info.header or info.compression:
        yield "Compression", str(info.compression)
    if info.header:
        yield "Encryption", info.encryption or "none"
        yield "Signature", signature_text(info)


def info_as_json(info: ModelInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "format": info.format,
        "version": info.header and info.header.version,
        "size": info.size,
        "model_type": model_type_name(info.model_type),
        "quality_score": info.quality_score,
        "compression": str(info.compression),
        "checksummed": info.checksummed,
        "signed": info.signed,
        "signer": info.signer,
        "trusted": info.trusted,
        "encrypted": info.encrypted,
        "encryption": info.encryption,
        "shards": info.shards,
        "parameters": info.parameters,
        "metadata": info.metadata.to_dict(),
        "files": info.files,
        "tensors": [vars(tensor) for tensor in info.tensors],
    }
