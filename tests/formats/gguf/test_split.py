"""Writing split GGUF. bench/test_gguf_tools.py compares the files with llama-gguf-split's."""

import errno
import itertools
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import apr
from tests import llamacpp, tiny
from tests.storage.test_faults import NEW, OLD, SYSTEM_CALLS, sabotage, which
from tests.support import WINDOWS, assert_same, posix_only, weights
from tests.tiny import Gguf, write_gguf

ONE_EACH, TWO_EACH = 2500, 4500  # sizes of parts, for the three tensors of OLD and NEW
THREE = [f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
TWO = [f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
FORMS = {None: ["m.gguf"], TWO_EACH: TWO, ONE_EACH: THREE}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def listing():
    return sorted(os.listdir())


def contents():
    return {name: Path(name).read_bytes() for name in listing()}


def refuse(*_):
    raise OSError(errno.EPERM, "Operation not permitted")


def test_the_parts_have_llama_gguf_splits_keys(run):
    write_gguf(Path("in.gguf"), OLD, lambda writer: writer.add_custom_alignment(32))
    assert run("convert", "in.gguf", "m.gguf", "--shard-size", ONE_EACH).stdout.startswith(THREE[0])
    kinds = [("split.no", ["UINT16"]), ("split.tensors.count", ["INT32"]), ("split.count", ["UINT16"])]
    for number, part in enumerate(map(Gguf, THREE)):
        assert list(part.kinds.items()) == list(Gguf("in.gguf").kinds.items()) * (number == 0) + kinds
        assert [part[name] for name, _ in kinds] == [number, 3, 3]
        assert_same(part.tensors, {f"t{number}": OLD[f"t{number}"]})
    assert "pass --force" in run("convert", "in.gguf", "m.gguf", "--shard-size", TWO_EACH, code=2).stderr
    run("convert", THREE[0], "m.gguf", "--force")
    assert Path("m.gguf").read_bytes() == Path("in.gguf").read_bytes()
    assert listing() == ["in.gguf", *THREE, "m.gguf"]  # The source stays.


def test_only_a_tensor_that_is_too_large_alone_exceeds_the_size():
    generator, seen = np.random.default_rng(0), set()
    for _ in range(40):
        model = {"t" * (at + 1): weights(int(size)) for at, size in enumerate(generator.integers(1, 200, 6))}
        limit, metadata = int(generator.integers(700, 1500)), {"text": "x" * 500}
        report = apr.save(model, "m.gguf", shard_size=limit, metadata=metadata)
        assert report.size == sum(map(os.path.getsize, listing()))
        assert_same(apr.load(report.destination), model)
        for name in listing():
            tensors = list(Gguf(name).tensors.values())
            if os.path.getsize(name) > limit:
                (tensor,) = tensors
                assert tensor.nbytes + 200 > limit  # with the smallest header and padding
                seen.add("too large")
            seen.add(len(tensors))
    assert seen >= {"too large", 0, 1, 2}


def test_the_size_is_used_to_the_byte():
    size = apr.save(OLD, "m.gguf").size
    assert apr.save(OLD, "m.gguf", shard_size=size).destination == "m.gguf"
    assert apr.save(OLD, "m.gguf", shard_size=size - 1).destination == TWO[0]
    size = os.path.getsize(TWO[0])
    for limit, count in ((size, 2), (size - 1, 1)):
        assert len(Gguf(apr.save(OLD, "m.gguf", shard_size=limit).destination).tensors) == count


def test_keys_above_the_size_are_an_error():
    with pytest.raises(ValueError, match="keys must all be in the first part"):
        apr.save(OLD, "m.gguf", shard_size=ONE_EACH, metadata={"text": "x" * ONE_EACH})
    assert not listing()


def test_odd_models_and_names():
    tied = {"a": OLD["t0"], "b": OLD["t0"]}
    assert apr.save(tied, "m.GGUF", shard_size=1, metadata={"general.alignment": 256}).destination == TWO[0]
    assert_same(apr.load(TWO[1]), tied)
    assert "general.alignment" not in Gguf(TWO[0]).kinds


@posix_only
def test_parts_go_beside_a_link():
    os.mkdir("blobs")
    apr.save(OLD, "blobs/x.gguf")
    os.symlink("blobs/x.gguf", "m.gguf")
    apr.save(NEW, "m.gguf", shard_size=ONE_EACH)
    assert (listing(), which("blobs/x.gguf")) == (["blobs", *THREE], 0)


@pytest.mark.parametrize(("old", "new"), list(itertools.product(FORMS, FORMS)))
def test_the_earlier_model_goes_and_is_reported(old, new):
    apr.save(OLD, "m.gguf", shard_size=old)
    for name in listing():
        os.chmod(name, 0o640)
    report = apr.save(NEW, "m.gguf", shard_size=new)
    assert (listing(), which(report.destination)) == (FORMS[new], 1)
    removals = [note.partition(": ")[2] for note in report.notes if note.startswith("removed")]
    assert removals == [", ".join(FORMS[old])] * (old != new)
    assert WINDOWS or {os.stat(name).st_mode & 0o777 for name in listing()} == {0o640}


def test_other_models_and_the_source_stay(run):
    apr.save(OLD, "m.gguf", shard_size=ONE_EACH)
    apr.save(OLD, "other.gguf", shard_size=ONE_EACH)
    apr.save(OLD, TWO[1])
    before = contents()
    for size, reason in ((ONE_EACH, "a part of the source"), (TWO_EACH, "is another model")):
        error = run("convert", THREE[0], "m.gguf", "--shard-size", size, "--force", code=1).stderr
        assert reason in " ".join(error.split())
    assert contents() == before
    apr.save(NEW, "m.gguf")
    assert set(listing()) == {*before, "m.gguf"} - {*THREE}


def test_a_model_is_split_onto_itself():
    apr.save(OLD, "m.gguf")
    apr.convert("m.gguf", "m.gguf", shard_size=ONE_EACH)
    assert (listing(), which(THREE[0])) == (THREE, 0)


def outcomes():
    """Which model each complete set or file is. A mix is an error."""
    return {which(form[0]) for form in FORMS.values() if all(map(os.path.exists, form))}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("old", "links"), [(ONE_EACH, True), (ONE_EACH, False), (TWO_EACH, True)])
@posix_only
def test_a_write_killed_at_any_system_call(monkeypatch, old, links):
    if not links:
        monkeypatch.setattr(os, "symlink", refuse)
    calls, seen = {*SYSTEM_CALLS, "symlink"} - {"open", "close", "pwrite", "fsync"}, []
    for count in itertools.count():
        apr.save(OLD, "m.gguf", shard_size=old)
        assert listing() == FORMS[old]
        if not (child := os.fork()):
            try:
                sabotage(monkeypatch, calls, count, lambda: os.kill(os.getpid(), signal.SIGKILL))
                apr.save(NEW, "m.gguf", shard_size=ONE_EACH)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        seen.append(outcomes())
        if status == 0:
            break
    assert (seen[0], seen[-1]) == ({0}, {1})
    assert all(seen) == links


@pytest.mark.parametrize(("old", "links"), [(ONE_EACH, True), (ONE_EACH, False), (None, True)])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()], ids=repr)
def test_a_failed_system_call_leaves_one_whole_model(monkeypatch, old, links, error):
    if not links:
        monkeypatch.setattr(os, "link", refuse)

    def fail():
        raise error

    for count in itertools.count():
        apr.save(OLD, "m.gguf", shard_size=old)
        assert listing() == FORMS[old]
        with pytest.MonkeyPatch.context() as patch:
            happened = sabotage(patch, ["fsync", "replace"], count, fail)
            try:
                apr.save(NEW, "m.gguf", shard_size=ONE_EACH)
            except type(error):
                assert happened
        assert outcomes() in ({0}, {1})
        if not happened:
            break
    assert outcomes() == {1}


def test_writers_take_turns():
    def write(number):
        model = {name: np.full((8, 64), number, np.float32) for name in OLD}
        apr.save(model, "m.gguf", shard_size=(ONE_EACH, ONE_EACH, TWO_EACH)[number % 3])

    for _ in range(3):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(write, range(6)))
        assert listing() in (TWO, THREE)
        assert len({array[0, 0] for array in apr.load(listing()[0]).values()}) == 1


@pytest.mark.parametrize("new", FORMS)
@posix_only
def test_the_parts_of_a_private_model_are_replaced_in_a_private_folder(monkeypatch, new):
    apr.save(OLD, "m.gguf", shard_size=ONE_EACH)
    for name in THREE:
        os.chmod(name, 0o600)
    modes = set()
    monkeypatch.setattr(
        os, "fsync", lambda _: modes.update(p.stat().st_mode for p in Path().glob(".*.partial"))
    )
    apr.save(NEW, "m.gguf", shard_size=new)
    assert {mode & 0o777 for mode in modes} == {0o700}


@pytest.mark.parametrize("newcomer", ["m.gguf", THREE[1], TWO[0]])
def test_without_force_a_file_that_appears_stays(run, monkeypatch, newcomer):
    apr.save(OLD, "in.apr")
    monkeypatch.setattr(os, "fsync", lambda _: Path(newcomer).write_text("mine"))
    assert "appeared while" in run("convert", "in.apr", "m.gguf", "--shard-size", ONE_EACH, code=1).stderr
    assert (listing(), Path(newcomer).read_text()) == (["in.apr", newcomer], "mine")


def test_a_model_that_is_replaced_while_it_is_opened(monkeypatch):
    from apr.storage.local import LocalFile

    apr.save(OLD, "m.gguf", shard_size=TWO_EACH)
    sibling = LocalFile.sibling

    def replace_first(*arguments):
        with ThreadPoolExecutor(1) as another_thread:
            another_thread.submit(apr.save, NEW, "m.gguf", shard_size=TWO_EACH).result()
        return sibling(*arguments)

    monkeypatch.setattr(LocalFile, "sibling", replace_first)
    with pytest.raises(apr.FormatError, match="has changed"):
        apr.open(TWO[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("size", [1000, None])
def test_workers_write_the_same_bytes(size):
    apr.save(OLD, "in.apr")
    apr.convert("in.apr", "m.gguf", quantize="q8_0", shard_size=size)
    expected = contents()
    apr.save(NEW, "m.gguf", shard_size=TWO_EACH)
    with ProcessPoolExecutor(1, get_context("spawn" if WINDOWS else "fork")) as workers:
        apr.convert("in.apr", "m.gguf", quantize="q8_0", shard_size=size, executor=workers)
    assert contents() == expected
    assert len(expected) == (4 if size else 2)


@pytest.mark.models
def test_llama_cpp_computes_the_same_from_the_parts(tmp_path):
    folder = tiny.write_folder(tmp_path / "tiny", *tiny.decoder(layers=2))
    reports = [apr.convert(folder, f"{size}.gguf", shard_size=size) for size in (None, 2000, 20_000)]
    assert not Gguf(reports[1].destination).tensors
    found = []
    for report in reports:
        with llamacpp.load(report.destination, context=32, logits_all=True) as model:
            found.append(llamacpp.logits(model, [0, 1, 2]).tobytes())
    assert found == found[:1] * 3
