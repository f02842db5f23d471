"""A release's README.md: a model card for the Hub, in which each statement follows from the listed files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import quote

from apr.byte_sizes import format_size
from apr.evaluation.result import Evaluation, loss_of
from apr.mapping.lineage import is_hub_id
from apr.metadata.front_matter import join_front_matter
from apr.releases import guide
from apr.releases.choice import beaten_by, recommended
from apr.releases.commands import release_commands
from apr.releases.figures import figures
from apr.releases.front_matter import HUB, front_matter, license_names
from apr.releases.listing import Listed
from apr.releases.markdown import code, escaped, file_link, table
from apr.releases.names import ReleasedModel, Repository
from apr.releases.record import Text
from apr.releases.traits import Traits

Key = TypeVar("Key")

_FORMATS = {"gguf": "GGUF", "apr": ".apr"}
_MOST_NAMES = 20  # the most base models, or adapters, that the card names


class Links(NamedTuple):
    """What a card refers to, apart from the models: its place on the Hub, and the other pages."""

    repository: Repository
    sums: str
    signer: str | None  # the fingerprint of the key that signs `sums`
    plot: str | None
    licenses: dict[str, str]  # each one's name here, by its name in the source
    samples: Sequence[str]


def model_card(identity: ReleasedModel, listed: Sequence[Listed], traits: Traits, links: Links) -> str:
    """Return the card's text. `listed` has the largest files first."""
    models = [each for each in listed if each.order.kind == "model"]
    formats = [kind for kind in _FORMATS if any(model.order.format == kind for model in models)]
    fields = front_matter(identity, listed, links.licenses)
    usual, signed = recommended(models), bool(links.signer)
    projector = next((each for each in listed if each.order.kind == "projector" and usual.use), None)
    paragraphs = [
        f"# {escaped(identity.stem)} in {' and '.join(_FORMATS[kind] for kind in formats)}",
        " ".join(_origin(identity, models)),
        "## Which file to choose",
        *guide.choosing(models, traits),
        _table(models),
        *_calibration(models, links.samples),
        *_companions(identity, listed),
        *_edits(listed),
        "## Download and run",
        *guide.downloading(usual, projector, links.repository, links.sums, signed=signed),
        *(guide.running(usual, projector, links.repository, traits) if usual.use else ()),
        *guide.loading([each for each in models if each.order.format == "apr"]),
        *_requirements(listed),
        *guide.prompt_format(traits),
        *(guide.signature(links.signer) if links.signer else ()),
        *_quality(identity, models, links.plot),
        *_license(identity, fields.get("license_link"), links.licenses),
        "## How it was made",
    ]
    for version, commands in release_commands(models, links.repository.name, signed=signed).items():
        paragraphs += f"With apr {escaped(version)}:", code(commands)
    return join_front_matter(fields, "\n\n".join(paragraphs))


def by_conditions(listed: Iterable[Listed]) -> list[list[Listed]]:
    """Group the measured models so that figures within a group compare. The largest group is first."""
    groups = _grouped(listed, lambda each: each.measurement.conditions if each.measurement else None)
    return sorted(groups.values(), key=len, reverse=True)


def _origin(identity: ReleasedModel, models: Sequence[Listed]) -> Iterator[str]:
    name = _model_link(identity.hub_id or identity.stem)
    if identity.quantization:
        yield f"{name}, converted by apr from {escaped(identity.origin)}."
        yield f"That source was already quantized ({escaped(identity.quantization)})."
        yield "Every file here has its loss too, even one of a wider type."
    else:
        yield f"{name}, {'quantized' if any(model.quantized for model in models) else 'converted'} by apr."
    if identity.adapters and identity.parents:
        is_own = identity.adapters == identity.parents
        adapters = "the adapter in its folder" if is_own else _model_links(identity.adapters)
        yield f"It is a fine-tune: {_model_links(identity.parents)}, with {adapters} merged into it."
    elif identity.parents and not identity.hub_id:
        yield f"Its source says that it derives from {_model_links(identity.parents)}."


def _model_links(names: Sequence[str]) -> str:
    return ", ".join(map(_model_link, names[:_MOST_NAMES])) + (" and others" if names[_MOST_NAMES:] else "")


def _model_link(name: str) -> str:
    return f"[{escaped(name)}]({HUB}{name})" if is_hub_id(name) else escaped(name)


def _table(models: Sequence[Listed]) -> str:
    columns = figures(models)
    rows = [["File", *columns, "Notes"], [":---", *["---:"] * len(columns), ":---"]]
    for model, cells in zip(models, zip(*columns.values(), strict=True), strict=True):
        rows.append([_link(model), *map(escaped, cells), _notes(model, models)])
    has_notes = any(row[-1] != "-" for row in rows[2:])
    return table(rows if has_notes else (row[:-1] for row in rows))


def _notes(model: Listed, models: Sequence[Listed]) -> str:
    notes = ["edited"] if model.edited else ["calibrated"] if model.calibrated else []
    if better := beaten_by(model, models):
        notes.append(f"beaten by {escaped(better.order.label)}")
    return ", ".join(notes) or "-"


def _link(listed: Listed) -> str:
    count = len(listed.files)
    return f"{file_link(listed.path)} ({count} files)" if count > 1 else file_link(listed.path)


def _calibration(models: Sequence[Listed], samples: Sequence[str]) -> Iterator[str]:
    by_text = _grouped(models, lambda each: each.order.calibration if each.calibrated else None)
    for text, group in by_text.items():
        kept = f" What it wrote is in {file_link(text.samples_page)}." if text.samples_page in samples else ""
        name = _text_name(text, models)
        yield f"The rounding of {_names(group, among=models)} was calibrated on {name}.{kept}"
    for text, group in _grouped(models, lambda each: None if each.edited else each.order.imatrix).items():
        yield f"The importance matrix {_text_name(text, models)} guided {_names(group, among=models)}."


def _quality(identity: ReleasedModel, models: Sequence[Listed], plot: str | None) -> Iterator[str]:
    if not (groups := by_conditions(models)):
        return
    assert groups[0][0].measurement
    name, _, _ = loss_of(own := groups[0][0].measurement.own)
    source = escaped(identity.origin) + (" with its adapters" if models[0].order.adapters else "")
    caveat = " The loss of the source's own quantization is not in these figures."
    yield from ("## Quality", _meaning(own, source) + (caveat if identity.quantization else ""))
    for group in groups:
        measurement = group[0].measurement
        assert measurement
        text, runtime, source_runtime = measurement.conditions
        perplexity = measurement.source_perplexity
        sentences = [
            f"The figures of {_names(group, among=models)} were measured in {escaped(runtime)}, on "
            f"{measurement.own.tokens:,} tokens of {_text_name(text, models)}.",
            f"The source ran in {escaped(source_runtime)}"
            + ("." if perplexity is None else f", with a perplexity of {perplexity:.2f}."),
        ]
        if text.own and not _writes_text(models):
            sentences.append("Your own text can give other figures.")
        elif text.own:
            sentences.append(
                "The model wrote that text for measuring alone. Real text can give other figures."
            )
        elif seen := [
            each for each in group if (used := each.order.calibration) and text.sha256 in used.sha256
        ]:
            names = _names(seen, among=models)
            sentences.append(f"That text calibrated {names}, so expect more loss on others.")
        yield " ".join(sentences)
        if kinds := list(measurement.own.kl_by_kind):
            yield _kinds_table(group, kinds)
        yield from _gains(group, name)
        if plot and group is groups[0]:
            yield f"![{name} against size]({quote(plot)})"


def _meaning(found: Evaluation, source: str) -> str:
    """Explain the figures that this kind of model has."""
    if found.cosine is not None:
        return (
            f"Cosine is how near a file's embeddings are to those of the source, {source}: 1 is the same. "
            "Same neighbours is the share of each passage's ten nearest that both find."
        )
    if found.rank_agreement is not None:
        return f"Rank agreement is how often a file orders two passages as the source, {source}, does."
    return (
        f"KL divergence is how far a file's predictions are from those of the source, {source}, in nats "
        "a token: lower is better. Same top token is how often both find the same token the most likely. "
        "Quality puts the divergence in a word, from excellent through good, fair and poor to broken."
    )


def _gains(group: Sequence[Listed], loss_name: str) -> Iterator[str]:
    """Compare the calibrated files with plain ones, in words."""
    lines = [
        f"- {escaped(model.order.label)} has {found.loss:.5f}. "
        f"Rounded plainly, it has {loss_of(found.plain).value:.5f}, at {format_size(found.plain.size)}."
        for model in group
        if (found := model.measurement) and found.plain
    ]
    if lines:
        yield from (f"This is what calibration does to the loss ({loss_name}):", "\n".join(lines))


def _kinds_table(group: Sequence[Listed], kinds: Sequence[str]) -> str:
    rows = [
        ["KL divergence", *(escaped(kind.capitalize()) for kind in kinds)],
        [":---", *["---:"] * len(kinds)],
    ]
    for model in group:
        assert model.measurement
        by_kind = model.measurement.own.kl_by_kind
        rows.append([_link(model), *(f"{by_kind[kind]:.5f}" if kind in by_kind else "-" for kind in kinds)])
    return table(rows)


def _companions(identity: ReleasedModel, listed: Sequence[Listed]) -> Iterator[str]:
    gguf_kinds = {each.order.kind for each in listed if each.order.format == "gguf"}
    if identity.has_vision and "model" in gguf_kinds and "projector" not in gguf_kinds:
        yield "There is no vision projector here, so the GGUF files take only text."
    for each in listed:
        if each.order.kind == "projector":
            yield f"For images, add the vision projector, {_link(each)} ({format_size(each.size)})."
        elif each.order.kind == "imatrix":
            name = _text_name(each.order.calibration if each.calibrated else None, listed)
            yield f"{_link(each)} is an importance matrix from {name}, for making other sizes."


def _edits(listed: Sequence[Listed]) -> Iterator[str]:
    if edited := [each for each in listed if each.edited]:
        yield f"Edited or replaced since, so not what the commands below make: {_names(edited)}."


def _requirements(listed: Sequence[Listed]) -> Iterator[str]:
    models = [each for each in listed if each.order.kind == "model"]
    for build, group in _grouped(listed, lambda each: each.oldest_build).items():
        yield f"Use llama.cpp b{build} or newer for {_names(group, among=models)}."
    if bare := [model for model in models if model.order.format == "gguf" and not model.use]:
        yield f"llama.cpp cannot run {_names(bare)} as a language model."
    for signer, group in _grouped(models, lambda each: each.signer).items():
        yield f"The key `{signer}` signed {_names(group, among=models)}."


def _license(identity: ReleasedModel, link: str | None, files: Mapping[str, str]) -> Iterator[str]:
    names, terms = license_names(identity), [file_link(name) for name in files.values()]
    if link and link not in files.values():
        terms.append(f"[its terms]({quote(link, safe=':/?=&#%')})")
    sentences = [f"The source's licence is {escaped(', '.join(names))}."] if names else []
    if terms:
        sentences.append(f"See {', '.join(terms)}.")
    if sentences:
        yield from ("## Licence", " ".join(sentences))


def _names(group: Sequence[Listed], among: Sequence[Listed] = ()) -> str:
    if list(group) == list(among):
        return "every model here"
    return ", ".join(escaped(each.path) for each in group)


def _writes_text(models: Sequence[Listed]) -> bool:
    """Tell a language model from an encoder by its figures. Calibrating with no text always measures."""
    return all(model.measurement.own.kl is not None for model in models if model.measurement)


def _text_name(text: Text | None, models: Sequence[Listed]) -> str:
    if text is None:
        return "a text"
    names = [escaped(name) for name in (text.name or "a text", *text.others)] if text.sha256 else []
    own = "the model's own text" if _writes_text(models) else "the text that ships with apr"
    return " and ".join([*names, own] if text.own else names)


def _grouped(listed: Iterable[Listed], key: Callable[[Listed], Key | None]) -> dict[Key, list[Listed]]:
    """Group the files by `key`, and leave out those whose key is None."""
    groups = defaultdict(list)
    for each in listed:
        if (value := key(each)) is not None:
            groups[value].append(each)
    return groups
