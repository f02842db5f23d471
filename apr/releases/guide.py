"""The parts of a card that guide a downloader: choosing a file, and fetching, checking and running it."""

import re
import shlex
from collections.abc import Iterator, Sequence

from apr.architectures.uses import SERVER_FLAGS
from apr.byte_sizes import format_size
from apr.releases.checksums import SIGNATURE, SUMS
from apr.releases.choice import beaten_by, recommended
from apr.releases.front_matter import HUB
from apr.releases.listing import Listed
from apr.releases.markdown import code, file_link
from apr.releases.names import Repository
from apr.releases.traits import Traits

_OLLAMA_TAG = re.compile(r"\w[\w.-]{0,79}", re.ASCII)


def choosing(models: Sequence[Listed], traits: Traits) -> Iterator[str]:
    """Say which file suits how much memory. `models` has the largest first."""
    usual = recommended(models)
    files = [each for each in models if each.order.format == usual.order.format]
    worthy = [each for each in files if not beaten_by(each, models)]
    advice = "Take the first file that fits in your free memory. It runs fastest if it fits in your GPU's. "
    if traits.usual_cache:
        cache = f"{format_size(traits.usual_cache)} for a context of {traits.usual_context:,} tokens"
        counted = f"the weights plus {cache}. Leave a few hundred MB more for llama.cpp's own buffers"
    else:
        counted = "the weights alone. Running them takes some more"
    yield f"{advice if worthy[1:] else ''}The memory below is {counted}."
    lines = []
    for model in worthy:
        line = f"- With **{format_size(model.size + traits.usual_cache)}**, take {file_link(model.path)}."
        if model.measurement and model.measurement.own.quality:
            line += f" Its quality is {model.measurement.own.quality}."
        lines.append(line + (" This is the usual choice." if model is usual and worthy[1:] else ""))
    yield "\n".join(lines)
    if len(worthy) < len(files):
        yield "A file that the table marks as beaten loses more than another that is no larger."
    if traits.context_length:
        longest = f" Using all of it takes {format_size(traits.full_cache)} beside the weights."
        length = f"The model's context length is {traits.context_length:,} tokens."
        yield length + (longest if traits.full_cache > traits.usual_cache else "")


def downloading(
    model: Listed, projector: Listed | None, repository: Repository, sums: str, *, signed: bool
) -> Iterator[str]:
    files = [*model.files, *(projector.files if projector else ()), sums, *([SIGNATURE] if signed else [])]
    if not repository.owner:
        yield "In the lines below, replace `OWNER` with the account that this page is under."
    yield _shell(
        ["hf", "download", repository.id, *files, "--local-dir", repository.name],
        ["cd", repository.name],
        ["sha256sum", "--check", "--ignore-missing", sums],
    )


def running(model: Listed, projector: Listed | None, repository: Repository, traits: Traits) -> Iterator[str]:
    """Give the lines for each program that can run a GGUF file."""
    words = ["llama-server", "--model", *(["BASE.gguf", "--lora"] if model.use == "lora" else []), model.path]
    words += SERVER_FLAGS[model.use or "model"]
    if projector:
        words += "--mmproj", projector.path
    if traits.usual_context:
        words += "--ctx-size", str(traits.usual_context), "--parallel", "1"
    yield from ("With llama.cpp:", _shell(words))
    if model.use in ("model", "embedding"):
        yield from _in_ollama(model, repository)
        yield "With LM Studio, which downloads the file itself:"
        yield _shell(["lms", "get", f"{HUB}{repository.id}/blob/main/{model.path}"])


def _in_ollama(model: Listed, repository: Repository) -> Iterator[str]:
    is_split = len(model.files) > 1
    if not is_split and _OLLAMA_TAG.fullmatch(model.path):
        yield "With Ollama, which downloads the file itself:"
        action = "run" if model.use == "model" else "pull"
        yield _shell(["ollama", action, f"hf.co/{repository.id}:{model.path}"])
        return
    # The Hub serves Ollama no split file, and Ollama takes no other name as a tag.
    path, name = "merged.gguf" if is_split else model.path, repository.name.lower()
    lines = [shlex.join(["llama-gguf-split", "--merge", model.path, path])] if is_split else []
    lines += f"echo {shlex.quote(f'FROM ./{path}')} > Modelfile", f"ollama create {name}"
    yield from ("With Ollama:", code([*lines, f"ollama run {name}"] if model.use == "model" else lines))


def loading(models: Sequence[Listed]) -> Iterator[str]:
    """Give the line that checks one of these .apr files."""
    if models:
        model = recommended(models)
        yield "An .apr file is for Python's `apr` package, and not for llama.cpp. To check one:"
        yield _shell(["apr", "verify", model.path, *(["--trust", "../KEY.pub"] if model.signer else [])])


def prompt_format(traits: Traits) -> Iterator[str]:
    if traits.has_template is None:
        return
    yield "## Prompt format"
    if not traits.has_template:
        yield "The model has no chat template: give it plain text to continue."
    elif traits.prompt:
        yield "Each file holds the model's chat template, which a chat program applies for you. It gives:"
        yield code(traits.prompt.split("\n"), "text")
    else:
        yield "Each file holds the model's chat template, which a chat program applies for you."


def signature(signer: str) -> Iterator[str]:
    yield "## Signature"
    yield (
        f"{SUMS} lists every file here, this page too, and the key `{signer}` signed it. Get that key from "
        "the publisher by another way than this page, and save it beside the folder as `KEY.pub`. Then, in "
        "the folder, with OpenSSL 3:"
    )
    check = f"openssl pkeyutl -verify -pubin -inkey ../KEY.pub -rawin -in {SUMS} -sigfile {SIGNATURE}"
    yield code([f"{check} &&", f"sha256sum --check {SUMS}"])
    yield (
        "If you have downloaded only some of the files, add `--ignore-missing`, and see that each of them is "
        "listed as OK. `apr verify . --trust ../KEY.pub` checks a whole folder, and also refuses a file that "
        "was added."
    )


def _shell(*commands: Sequence[str]) -> str:
    return code(map(shlex.join, commands))
