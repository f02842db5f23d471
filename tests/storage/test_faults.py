"""Whatever goes wrong in a write, the destination is the old model or the new one."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import time
from traceback import walk_stack

import pytest

import apr
from apr.storage import system
from apr.storage.sinks import AtomicFile
from apr.storage.system import ENDING_SIGNALS
from tests.support import ROOT, WINDOWS, assert_same, posix_only, raw, sparse_model, weights

OLD = {f"t{index}": weights(8, 64, seed=index) for index in range(3)}
NEW = {f"t{index}": weights(8, 64, seed=9 + index) for index in range(3)}
SYSTEM_CALLS = ("pwrite", "fsync", "close", "replace", "link", "unlink", "open", "mkdir")


def with_writer(model, path):
    with apr.Writer(path) as writer:
        for name, array in model.items():
            writer.add_tensor(name, array)


WRITES = {
    "one file": ("m.apr", apr.save),
    "compressed": ("m.apr", lambda model, path: apr.save(model, path, compression="lz4")),
    "writer": ("m.apr", with_writer),
    "shards": ("m.apr", lambda model, path: apr.save(model, path, shard_size=1)),
    "safetensors": ("m.safetensors", apr.save),
    "gguf": ("m.gguf", apr.save),
    "folder": ("m/", apr.save),
    "sharded folder": ("m/", lambda model, path: apr.save(model, path, shard_size=1)),
}


@pytest.fixture
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def which(path):
    apr.verify(path)
    found = {name: raw(array) for name, array in apr.load(path).items()}
    return [{name: raw(array) for name, array in model.items()} for model in (OLD, NEW)].index(found)


def is_cleaning_up():
    """Whether this is a finalizer, which has nobody to report to."""
    return any(frame.f_code.co_filename.endswith("weakref.py") for frame, _ in walk_stack(sys._getframe()))


def sabotage(patch, names, count, fault):
    """Make the `count`th of these system calls meet `fault`. The list that is returned tells if one did."""
    calls, happened = itertools.count(), []

    def wrap(name, real):
        def call(*arguments, **options):
            if not is_cleaning_up() and next(calls) == count:
                happened.append(name)
                if name == "close":
                    real(*arguments)  # The descriptor is gone even when closing fails.
                fault()
            return real(*arguments, **options)

        return call

    for name in names:
        patch.setattr(os, name, wrap(name, getattr(os, name)))
    return happened


@pytest.mark.parametrize("kind", [kind for kind in WRITES if "folder" not in kind])
@pytest.mark.usefixtures("no_waiting_for_the_disk")
def test_an_old_file_that_another_writer_removes_during_the_checks(tmp_path, monkeypatch, kind):
    name, write = WRITES[kind]
    write(OLD, path := f"{tmp_path}/{name}")
    monkeypatch.setattr(system, "check_removable", os.remove)
    write(NEW, path)
    assert which(path) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", WRITES)
@pytest.mark.usefixtures("no_waiting_for_the_disk")
@posix_only
def test_a_write_killed_at_any_system_call(tmp_path, kind):
    name, write = WRITES[kind]
    path, outcomes = f"{tmp_path}/{name}", set()
    write(OLD, path)
    clean = listing(tmp_path)
    for count in itertools.count():
        if not (child := os.fork()):
            try:
                sabotage(
                    pytest.MonkeyPatch(), SYSTEM_CALLS, count, lambda: os.kill(os.getpid(), signal.SIGKILL)
                )
                write(NEW, path)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        outcomes.add(which(path))
        write(OLD, path)
        assert listing(tmp_path) == clean
        if status == 0 and count > 20:
            break
    assert outcomes == {0, 1}


@pytest.mark.parametrize("kind", WRITES)
@pytest.mark.parametrize("call", ["write" if WINDOWS else "pwrite", "fsync", "close", "replace"])
@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr
)
@pytest.mark.usefixtures("no_waiting_for_the_disk")
def test_a_failed_system_call(tmp_path, kind, call, error):
    name, write = WRITES[kind]
    path, failures = f"{tmp_path}/{name}", []
    write(OLD, path)
    clean = listing(tmp_path)

    def fail():
        raise error

    for count in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            happened = sabotage(patch, [call], count, fail)
            try:
                write(NEW, path)
                raised = None
            except type(error) as caught:
                raised = caught
        assert raised or which(path) == 1
        if raised:
            failures.append(which(path))
        if isinstance(raised, OSError):
            assert (raised.errno, raised.filename) == (errno.ENOSPC, path)
        assert not [entry for entry in listing(tmp_path) if "partial" in entry]
        write(OLD, path)
        assert listing(tmp_path) == clean
        if not happened:
            break
    assert failures[0] == 0


def command(*arguments, **options):
    arguments = [sys.executable, "-m", "apr", *map(str, arguments)]
    return subprocess.Popen(arguments, cwd=ROOT, stderr=subprocess.PIPE, text=True, **options)


@posix_only
def test_a_real_limit_on_size_fails_the_command(tmp_path, path):
    apr.save({"w": weights(1024, 1024)}, tmp_path / "in.apr")
    apr.save(OLD, path)
    import resource

    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99_999, 99_999))  # noqa: E731
    with command("convert", tmp_path / "in.apr", path, "--force", preexec_fn=limit) as process:
        assert process.communicate()[1] == f"apr: {path}: File too large\n"
    assert (process.returncode, which(path), listing(tmp_path)) == (1, 0, ["in.apr", "model.apr"])


@pytest.mark.parametrize("number", [signal.SIGINT, *ENDING_SIGNALS])
@posix_only
def test_a_signal_ends_a_long_job_cleanly(tmp_path, path, number):
    source = tmp_path / "in.safetensors"
    sparse_model(source, {"w": (1 << 25, 1024)})  # 64 GiB
    apr.save(OLD, path)
    restore = lambda: signal.signal(number, signal.SIG_DFL)  # noqa: E731
    with command("convert", source, path, "--force", "--compress", "zstd", preexec_fn=restore) as process:
        while not any(entry.stat().st_size for entry in tmp_path.glob(".*.partial")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=5)[1]
    assert (process.returncode, which(path)) == (128 + number, 0)
    assert listing(tmp_path) == ["in.safetensors", "model.apr"]


@posix_only
def test_nohup_still_ignores_a_hangup(tmp_path, path):
    sparse_model(tmp_path / "in.safetensors", {"w": (1 << 25, 1024)})
    nohup = lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)  # noqa: E731
    with command(
        "convert", tmp_path / "in.safetensors", path, "--compress", "zstd", preexec_fn=nohup
    ) as process:
        while not list(tmp_path.glob(".*.partial")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM


@posix_only
def test_modes_follow_the_umask_or_the_old_file(path):
    previous = os.umask(0o022)
    try:
        apr.save(OLD, path)
        assert path.stat().st_mode & 0o777 == 0o644
        for mode in (0o640, 0o666, 0o444):
            path.chmod(mode)
            apr.save(NEW, path, shard_size=1)
            assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {mode}
    finally:
        os.umask(previous)


@posix_only
def test_an_output_that_is_the_input_does_not_damage_it(path, tmp_path):
    apr.save(OLD, path)
    (tmp_path / "soft.apr").symlink_to(path)
    os.link(path, tmp_path / "hard.apr")
    for name in ("./model.apr", "soft.apr", "hard.apr"):
        apr.convert(path, f"{tmp_path}/{name}", compression="zstd")
        assert_same(apr.load(path), OLD)
        assert_same(apr.load(tmp_path / name), OLD)
    assert (tmp_path / "soft.apr").is_symlink()


def test_two_writers_do_not_sweep_each_other(path):
    with AtomicFile(str(path), sync=False) as slow:
        slow.write_at(0, apr.save_to_bytes(NEW))
        apr.save(OLD, path)
        assert which(path) == 0
    assert (which(path), listing(path.parent)) == (1, ["model.apr"])


def test_odd_destinations(tmp_path):
    apr.save(OLD, tmp_path / ("é" * 125 + ".apr"))
    (tmp_path / "folder.apr").mkdir()
    for name, message in (("folder.apr", "directory.*folder.apr"), ("no/such.apr", "No such.*such.apr")):
        with pytest.raises(OSError, match=message):
            apr.save(OLD, tmp_path / name)


@posix_only
def test_a_named_pipe_is_no_model(tmp_path):
    os.mkfifo(tmp_path / "pipe.apr")
    with pytest.raises(OSError, match=r"not a regular.*pipe\.apr"):
        apr.save(OLD, tmp_path / "pipe.apr")
    with pytest.raises(OSError, match="not a regular"):
        apr.load(tmp_path / "pipe.apr")


def test_sync_can_be_skipped(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    apr.save(OLD, path, sync=False)
    assert not synced
    apr.save(OLD, path)
    assert len(synced) == (1 if WINDOWS else 2)  # the file, then its folder
