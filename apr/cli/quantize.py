"""The `apr quantize` command, which takes llama-quantize's command line."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from apr.cli.flags import as_utf8, count_option, file_option, list_option
from apr.cli.progress import progress_bar
from apr.cli.reading import FILE_OR_URL, json_flag
from apr.cli.reports import show_report
from apr.conversion.destination import check_before_opening
from apr.conversion.llama_quantize import QuantizeFlags, quantize_gguf
from apr.errors import UsageError, located
from apr.formats.opening import open_source
from apr.metadata.gguf_values import Kind, Value, typed
from apr.planning.policy import override_type
from apr.planning.recipes import COPY, RECIPES, find_recipe
from apr.storage.urls import Url, is_url, path_or_url, public_name
from apr.tensors.options import Access, SaveOptions
from apr.tensors.source import Source
from apr.text import decode_text

_NAMES = {*RECIPES, "Q3_K", "Q4_K", "Q5_K", COPY}
# llama-quantize lists these aliases first, so they name its default output.
_BY_NUMBER = {str(recipe.file_type): name.replace("_K_M", "_K") for name, recipe in reversed(RECIPES.items())}
_PARSERS: dict[str, tuple[Kind, Any]] = {
    "int": (Kind.U32, int),
    "float": (Kind.F32, float),
    "bool": (Kind.BOOL, {"true": True, "false": False}.__getitem__),
    "str": (Kind.STRING, str),
}


class _OrderedFlagsCommand(click.Command):
    """A command that records its flags' order: two flags give patterns, and the first match wins."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["flags"] = [parameter.name for parameter in self.make_parser(ctx).parse_args([*args])[2]]
        return super().parse_args(ctx, args)


@click.command(cls=_OrderedFlagsCommand, short_help="Quantize with llama-quantize's command line.")
@click.argument("source", metavar="IN.gguf")
@click.argument("rest", metavar="[OUT.gguf] TYPE [THREADS]", nargs=-1, required=True)
@click.option("--allow-requantize", is_flag=True, help="Quantize tensors that are already quantized.")
@click.option("--leave-output-tensor", is_flag=True, help="Keep output.weight as it is.")
@click.option("--pure", is_flag=True, help="One type for every eligible tensor, with no mix.")
@click.option("--imatrix", metavar="FILE", type=FILE_OR_URL, help="An importance matrix.")
@click.option(
    "--include-weights", metavar="TEXT", multiple=True, help="Use it only for names with this text."
)
@click.option("--exclude-weights", metavar="TEXT", multiple=True, help="Use it only for names without it.")
@click.option("--output-tensor-type", metavar="T", help="The output layer's type.")
@click.option("--token-embedding-type", metavar="T", help="The token embedding's type.")
@list_option("--tensor-type", metavar="REGEX=T", help="A type for some tensors.")
@file_option("--tensor-type-file", metavar="FILE", multiple=True, help="A file of those pairs.")
@click.option("--prune-layers", metavar="L0,L1", multiple=True, help="Remove these layers.")
@click.option("--keep-split", is_flag=True, help="Write the same parts as IN has.")
@click.option("--override-kv", metavar="KEY=T:VALUE", multiple=True, help="T is int, float, bool or str.")
@click.option("--dry-run", is_flag=True, help="Show each tensor's type and the size; write nothing.")
@count_option(
    "--max-buffer-size", metavar="MiB", expose_value=False, help="Has no effect: apr holds only a few MiB."
)
@json_flag
def quantize(
    source: str,
    rest: tuple[str, ...],
    *,
    tensor_type: tuple[str, ...],
    tensor_type_file: tuple[str, ...],
    prune_layers: tuple[str, ...],
    override_kv: tuple[str, ...],
    as_json: bool,
    **other_flags: Any,
) -> None:
    """Quantize a GGUF file as llama-quantize does: the same types and keys, sooner.

    TYPE is a name, such as Q4_K_M or COPY, or llama-quantize's number for it. OUT is replaced if it exists.
    By default it is ggml-model-TYPE.gguf, beside IN.
    """
    destination, name, threads = _positional(source, rest)
    if other_flags["include_weights"] and other_flags["exclude_weights"]:
        raise click.UsageError("--include-weights and --exclude-weights cannot be used together")
    for flag in ("output_tensor_type", "token_embedding_type"):
        other_flags[flag] = None if other_flags[flag] is None else override_type(other_flags[flag])
    pairs = {
        "tensor_type": ([pair] for pair in tensor_type),
        "tensor_type_file": map(_words, tensor_type_file),
    }
    order = (flag for flag in click.get_current_context().meta["flags"] if flag in pairs)
    flags = QuantizeFlags(
        recipe=find_recipe(name),
        tensor_types=[_tensor_type(pair) for flag in order for pair in next(pairs[flag])],
        prune_layers=_layers(prune_layers),
        override_kv=dict(map(_override, override_kv)),
        **other_flags,
    )
    access = Access(headers_only=flags.dry_run)
    check_before_opening(destination, "gguf", dry_run=flags.dry_run)
    with closing(open_source(source, access)) as opened, progress_bar("Quantizing") as progress:
        if _is_input(destination, opened) and not flags.dry_run:
            raise UsageError(f"{public_name(destination)} is the input; give the output another name")
        options: SaveOptions = {"threads": threads, "progress": progress}
        report = quantize_gguf(opened, destination, flags, options)
    show_report(report, dry_run=flags.dry_run, as_json=as_json)


def _is_input(destination: str, source: Source) -> bool:
    if is_url(destination):
        return public_name(destination) in (storage.name for storage in source.storages)
    files = source.local_files() if os.path.exists(destination) else ()
    return any(os.path.samefile(destination, file.path) for file in files)


def _positional(source: str, rest: Sequence[str]) -> tuple[str, str, int | None]:
    """Return the output's path, the type's name and the number of threads."""
    names = [_BY_NUMBER.get(word, word.upper()) for word in rest]
    at = 0 if names[0] in _NAMES else 1
    if at == len(rest) or names[at] not in _NAMES:
        types = ", ".join((*RECIPES, COPY))
        raise click.UsageError(f"found no TYPE in {' '.join(rest[:2])!r}; the types are {types}")
    if len(rest) > at + 2 or not all(word.isdecimal() for word in rest[at + 1 :]):
        raise click.UsageError(f"only a number of threads may follow TYPE, not {' '.join(rest[at + 1 :])!r}")
    usual = f"ggml-model-{names[0]}.gguf"
    beside = (
        (Url(source).parent / usual).text if is_url(source) else os.path.join(os.path.dirname(source), usual)
    )
    threads = int(rest[at + 1]) if rest[at + 1 :] else 0
    return path_or_url(rest[0] if at else beside), names[at], threads or None


def _words(path: str) -> list[str]:
    with located(path):
        return decode_text(Path(path).read_bytes(), "the list of types").split()


def _tensor_type(pair: str) -> tuple[re.Pattern[str], str]:
    pattern, _, dtype = pair.rpartition("=")
    if not pattern:
        raise UsageError(f"a tensor's type is given as REGEX=TYPE, such as attn_q=q8_0, not {pair!r}")
    try:
        return re.compile(pattern, re.IGNORECASE), override_type(dtype)
    except re.error as error:
        raise UsageError(f"{pattern!r} is no regular expression: {error}") from None


def _layers(flags: Sequence[str]) -> frozenset[int]:
    words = [word.strip() for flag in flags for word in flag.split(",")]
    if not all(word.isdecimal() for word in words):
        raise UsageError(f"--prune-layers takes numbers, such as 20,21, not {','.join(flags)!r}")
    return frozenset(map(int, words))


def _override(flag: str) -> tuple[str, Value]:
    match = re.fullmatch(r"([^=]{1,127})=(int|float|bool|str):(.*)", as_utf8(flag), re.DOTALL)
    if match is None:
        raise UsageError(f"--override-kv takes KEY=TYPE:VALUE, with int, float, bool or str, not {flag!r}")
    kind, parse = _PARSERS[match[2]]
    try:
        return match[1], typed(kind, parse(match[3]))
    except (KeyError, ValueError):
        raise UsageError(f"--override-kv {flag}: the value is no {kind.name.lower()}") from None
