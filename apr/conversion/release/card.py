"""A release's README.md: a model card for the Hugging Face Hub."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from apr.byte_sizes import format_size
from apr.constants import VERSION
from apr.conversion.release.folder import Entry
from apr.conversion.release.names import ModelNames
from apr.conversion.release.settings import Settings
from apr.metadata.front_matter import join_front_matter

_HUB = "https://huggingface.co/"
_TAG = re.compile(r"[\w.+-]{1,64}", re.ASCII)


class Contents(NamedTuple):
    """What a release's folder holds."""

    models: Mapping[str, Entry]  # by label, the largest first
    projector: Entry | None
    imatrix: Entry | None
    checksums: str
    plot: str | None


def model_card(identity: ModelNames, settings: Settings, contents: Contents) -> str:
    kind = "GGUF" if settings.format == "gguf" else ".apr"
    hub_id = identity.hub_id
    original = f"[{_escaped(hub_id)}]({_HUB}{hub_id})" if hub_id else _escaped(identity.stem)
    rounding = ", with rounding calibrated on a text" * bool(settings.calibration)
    paragraphs = [
        f"# {_escaped(identity.stem)} in {kind}",
        f"{original}, quantized by apr{rounding}.",
        "\n".join(_table(contents.models)),
        *_quality(settings, contents),
        *_companions(contents),
        "## Use",
        _code(*_use(settings, contents)),
        *_signature(settings),
        "## How it was made",
        f"With apr {VERSION}:",
        _code(_command(identity, settings)),
    ]
    return join_front_matter(_front_matter(identity, settings), "\n\n".join(paragraphs))


def figures(entry: Entry, plus_minus: str = "±") -> list[str]:
    """A model's size and bits per weight. If it was measured: KL divergence, same top token, perplexity."""
    cells = [format_size(entry.size), f"{entry.bits_per_weight:.2f}"]
    if entry.quality is None:
        return cells
    own = entry.quality.own
    error = "" if math.isnan(own.kl_error) else f" {plus_minus} {own.kl_error:.5f}"
    return [*cells, f"{own.kl:.5f}{error}", f"{own.same_top:.1%}", f"{own.perplexity:.2f}"]


def _front_matter(identity: ModelNames, settings: Settings) -> dict[str, Any]:
    """The Hub refuses a card with a malformed value, so only well-formed ones pass from the source's."""
    source = identity.card.to_dict() if identity.card else {}
    fields: dict[str, Any] = {
        "base_model": identity.hub_id or identity.stem,
        "base_model_relation": "quantized",
    }
    for key in ("license", "license_name", "pipeline_tag"):
        if values := _tags(source.get(key)):
            fields[key] = values[0].lower()
    link = source.get("license_link")
    if isinstance(link, str) and re.fullmatch(r"https://[^\s@]+", link):
        fields["license_link"] = link
    elif identity.hub_id and _tags(link):  # a file beside the source's card
        fields["license_link"] = f"{_HUB}{identity.hub_id}/blob/main/{_tags(link)[0]}"
    if languages := _tags(source.get("language")):
        fields["language"] = languages
    return fields | {"tags": [settings.format]}


def _tags(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and _TAG.fullmatch(item)]


def _table(models: Mapping[str, Entry]) -> Iterator[str]:
    titles = ["File", "Size", "Bits per weight"]
    if any(entry.quality for entry in models.values()):
        titles += ["KL divergence", "Same top token", "Perplexity"]
    yield _row(titles)
    yield _row([":---", *["---:"] * (len(titles) - 1)])
    for entry in models.values():
        yield _row([_link(entry), *figures(entry)])


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _link(entry: Entry) -> str:
    first, count = next(iter(entry.files)), len(entry.files)
    return f"[{_escaped(first)}]({quote(first)})" + f" ({count} files)" * (count > 1)


def _quality(settings: Settings, contents: Contents) -> Iterator[str]:
    quality, text = next(iter(contents.models.values())).quality, settings.evaluation
    if quality is None or text is None:
        return
    seen = ""
    if settings.calibration and settings.calibration.sha256 == text.sha256:
        seen = " That is the text that calibrated the files, so they will lose more on any other."
    yield (
        "KL divergence is how far a file's predictions are from the original model's, in nats a token: lower "
        "is better. Same top token is how often both find the same token the most likely. The original's "
        f"perplexity is {quality.original_perplexity:.2f}. All are measured on {quality.own.tokens:,} tokens "
        f"of {'a text' if isinstance(text.text, list) else _escaped(text.name)}.{seen}"
    )
    if contents.plot:
        yield f"![KL divergence against size]({quote(contents.plot)})"


def _companions(contents: Contents) -> Iterator[str]:
    if entry := contents.projector:
        yield f"For images, add the vision projector, {_link(entry)} ({format_size(entry.size)})."
    if entry := contents.imatrix:
        yield f"{_link(entry)} is an importance matrix from the calibration text, for making other sizes."


def _use(settings: Settings, contents: Contents) -> Iterator[str]:
    """The usual choice is Q4_K_M, or else the file nearest to its five bits a weight."""
    usual = contents.models.get("Q4_K_M") or min(
        contents.models.values(), key=lambda entry: abs(entry.bits_per_weight - 5)
    )
    name = next(iter(usual.files))
    yield f"sha256sum --check --ignore-missing {contents.checksums}"
    if settings.format == "gguf":
        projector = f" --mmproj {next(iter(contents.projector.files))}" if contents.projector else ""
        yield f"llama-server --model {name}{projector}"
    else:
        yield f"apr verify {name}" + " --trust KEY.pub" * bool(settings.signer)


def _signature(settings: Settings) -> Iterator[str]:
    if settings.signer:
        yield f"The files are signed by the key `{settings.signer.public_key.fingerprint}`."


def _command(identity: ModelNames, settings: Settings) -> str:
    """With all that decides the files, and no folder, host or key of the publisher's."""
    origin = f"./{identity.origin}" if identity.origin.startswith("-") else identity.origin
    words = ["apr", "release", origin, f"{identity.stem}-{settings.format.upper()}"]
    if recipes := [recipe for rung in settings.rungs if (recipe := rung.options.get("quantize"))]:
        words += "-q", ",".join(recipes)
    for rung in settings.rungs:
        words += ["--target-size", rung.label] * ("target_size" in rung.options)
    for sample, flag, tokens_flag in (
        (settings.calibration, "--calibrate", "--calibration-tokens"),
        (settings.evaluation, "--text", "--tokens"),
    ):
        if sample:
            words += flag, sample.name, *([tokens_flag, str(sample.tokens)] if sample.tokens else ())
    if settings.format != "gguf":
        words += "--format", settings.format
    if settings.shard_size:
        words += "--shard-size", str(settings.shard_size)
    if settings.signer:
        words += "--sign", "KEY"
    return shlex.join(words)


def _code(*lines: str) -> str:
    """No line starts with a backtick or holds a line end, so none can close the block."""
    return "\n".join(["```sh", *map(_printable, lines), "```"])


def _escaped(text: str) -> str:
    """An underscore inside a word is not markup."""
    return re.sub(r"[\\`*\[\]<>|&#!~$:@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _printable(text))


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)
