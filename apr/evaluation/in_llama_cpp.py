"""A GGUF file that llama.cpp runs as it is, in a process of its own. This needs no torch."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apr.architectures.pooling import POOLING, POOLING_TYPES, RANK
from apr.errors import UnsupportedError, says_out_of_memory
from apr.evaluation.result import LLAMA_CPP
from apr.evaluation.running import Advance, Logits, RunningModel, Vectors, scored_positions
from apr.metadata.gguf_values import lookup
from apr.runner.passages import Task
from apr.storage.local import LocalFile
from apr.tensors.job import Job
from apr.tensors.source import Naming, Source
from apr.texts.excerpts import FROM_START
from apr.texts.passages import Tokens
from apr.texts.sequences import SEQUENCE_LENGTH, Sequences, Text, read_sequences

_WORKER = os.path.join(os.path.dirname(__file__), "llama_cpp_worker.py")
_NORMAL_TOKEN = 1  # in tokenizer.ggml.token_type


def is_installed() -> bool:
    return find_spec("llama_cpp") is not None


def can_open(source: Source) -> bool:
    """Return whether the source is GGUF in local files, which is all that llama.cpp reads."""
    return source.format == "gguf" and all(isinstance(storage, LocalFile) for storage in source.storages)


def declared_context(source: Source) -> int | None:
    return _setting(source, "context_length", 0) or None


def is_encoder(source: Source) -> bool:
    return source.naming is Naming.GGUF and not _setting(source, "attention.causal", True)


def _task_of(source: Source) -> Task:
    """A decoder that ranks does so by its prediction of the next token, and is measured by that."""
    if is_encoder(source):
        return Task.RANK if _setting(source, POOLING, 0) == RANK else Task.EMBED
    return Task.EMBED if _setting(source, POOLING, 0) in POOLING_TYPES.values() else Task.PREDICT


def _setting(source: Source, name: str, default: int) -> int:
    keys = source.gguf_keys
    architecture = lookup(keys, "general.architecture", str, "")
    return int(lookup(keys, f"{architecture}.{name}", type(default), default))


class _Process:
    """A child process that runs llama_cpp_worker.py. `call` runs a method of its `Worker`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # The child finds llama_cpp where this process would, and ggml starts no debugger when it aborts.
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "GGML_NO_BACKTRACE": "1"}
        self._child = subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | settings,
        )

    def call(self, method: str, *arguments: object) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        try:
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
            result, refusal = pickle.load(self._child.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            code = self._child.wait()
            refusal = f"llama.cpp stopped ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
        if refusal:
            raise self._failure(refusal)
        return result

    def _failure(self, refusal: str) -> Exception:
        self._log.seek(0)
        log = self._log.read().decode(errors="replace").strip()
        if says_out_of_memory(log):
            return MemoryError(f"llama.cpp could not allocate enough for {self._name}")
        # llama.cpp gives the cause in its first line, and Python in its last.
        cause = log.rpartition("\n")[2] if "Traceback" in log else log.partition("\n")[0]
        cause = re.sub(r"^(\w+|\S+:\d+): ", "", cause)  # It starts with the place in llama.cpp's source.
        return UnsupportedError(f"{self._name}: {refusal}: {cause:.400}".removesuffix(": "))

    def close(self) -> None:
        self._child.kill()
        with suppress(BrokenPipeError), self._child, self._log:
            pass  # Leaving the block closes the pipes and the log, and waits for the child.


class _LlamaCppTokenizer:
    """llama.cpp's tokenizer, behind the part of transformers' interface that `read_sequences` uses."""

    def __init__(self, process: _Process, bos: int, chat_template: str | None) -> None:
        self._process = process
        self.bos_token_id, self.chat_template = bos if bos >= 0 else None, chat_template

    def encode(
        self,
        text: str,
        second: str | None = None,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        **_: object,
    ) -> list[int]:
        if second is not None:
            return list(self._process.call("encode_pair", text, second))
        tokens: list[int] = self._process.call("encode", text, add_special_tokens, not split_special_tokens)
        return tokens

    def get_chat_template(self, **_: object) -> str | None:
        return self.chat_template

    def apply_chat_template(self, messages: object, *, tools: object, chat_template: str, **_: object) -> str:
        return str(self._process.call("render_chat", chat_template, messages, tools))


class LlamaCppModel(RunningModel):
    runtime = LLAMA_CPP

    def __init__(self, source: Source, job: Job) -> None:
        self.source, self.task = source, _task_of(source)
        pooling = None
        if self.task is not Task.PREDICT:  # If it names no pooling, it takes the mean, as it does in torch.
            pooling = max(0, _setting(source, POOLING, 0)) or POOLING_TYPES["mean"]
        template = lookup(source.gguf_keys, "tokenizer.chat_template", str, None)
        self._process = _Process(source.name)
        try:
            files = source.local_files()
            paths = [file.path for file in files]
            loaded = self._process.call("load", paths, SEQUENCE_LENGTH, job.threads, pooling)
            for file in files:  # llama.cpp opened them by name.
                file.check_in_place()
        except BaseException:
            self.close()
            raise
        self.vocabulary_size = loaded["size"]
        self.tokenizer = _LlamaCppTokenizer(self._process, loaded["bos"], template)

    def ordinary_tokens(self) -> dict[int, str]:
        keys = self.source.gguf_keys
        tokens = lookup(keys, "tokenizer.ggml.tokens", list, [])
        kinds = lookup(keys, "tokenizer.ggml.token_type", list, [_NORMAL_TOKEN] * len(tokens))
        return {
            number: tokens[number]
            for number, kind in enumerate(kinds[: len(tokens)])
            if kind == _NORMAL_TOKEN
        }

    def read(self, text: Text, limit: int, length: int) -> Sequences:
        return read_sequences(text, self.tokenizer, limit, length, FROM_START)

    def logits(self, sequences: NDArray[np.int64], advance: Advance) -> Iterator[Logits]:
        for tokens in sequences.tolist():
            advance(1 / len(sequences))
            yield self._process.call("logits", tokens, scored_positions(len(tokens)))

    def vectors(self, inputs: list[Tokens], advance: Advance) -> Vectors:
        rows = []
        for tokens in inputs:
            rows.append(self._process.call("vector", tokens))
            advance(1 / len(inputs))
        return np.array(rows)

    def close(self) -> None:
        self._process.close()
