"""The lock protocol: one holder at a time, although each holder removes the lock file."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import apr
from apr.storage import system
from apr.storage.locks import acquire, acquire_folder, wait_for_commit
from apr.storage.staging import create_staging
from apr.tensors.work_folder import WorkFolder
from tests.support import ROOT, assert_same, weights


@pytest.mark.parametrize("removed", ["the file", "the folder"])
def test_the_lock_of_a_file_that_was_just_removed_does_not_count(tmp_path, monkeypatch, removed):
    folder, lock_descriptor = str(tmp_path / "work"), system.lock
    holders = [acquire_folder(folder, 0o700)]

    def after_the_first_has_left(*arguments, **options):
        if holders:
            holders.pop().release(remove_folder=removed == "the folder")
        return lock_descriptor(*arguments, **options)

    monkeypatch.setattr(system, "lock", after_the_first_has_left)
    second = WorkFolder(folder, "key")
    with pytest.raises(ValueError, match="another job is using"):
        WorkFolder(folder, "key")
    second.close(keep=True)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("folder", [False, True])
def test_a_slot_that_another_writer_takes_before_it_is_locked(path, monkeypatch, folder):
    make_folder, others = system.make_folder, []

    def and_lose_it(*arguments):
        make_folder(*arguments)
        monkeypatch.setattr(system, "make_folder", make_folder)
        others.append(create_staging(str(path), folder=folder))

    monkeypatch.setattr(system, "make_folder", and_lose_it)
    stagings = [create_staging(str(path), folder=True), *others]
    assert sorted(os.listdir(path.parent)) == [".model.apr.0.partial", ".model.apr.1.partial"]
    for staging in stagings:
        staging.discard()
    assert not os.listdir(path.parent)


def test_a_reader_waits_for_a_writer(tmp_path):
    lock = acquire(str(tmp_path / ".model.apr-lock"))
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(wait_for_commit, str(tmp_path / "model"))
        with pytest.raises(TimeoutError):
            reader.result(0.1)
        lock.release()
        reader.result(10)
    assert not os.listdir(tmp_path)


def test_without_locks_a_write_works_and_sweeps_nothing(path, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(system, "lock", unsupported)
    path.with_name(".model.apr.0.partial").write_text("perhaps a live writer's")
    apr.save(model := {"w": weights(8, 64)}, path)
    assert_same(apr.load(path), model)
    assert sorted(os.listdir(path.parent)) == [".model.apr.0.partial", "model.apr"]


def test_reading_does_not_import_filelock(tmp_path):
    apr.save({"w": weights(8, 64)}, f"{tmp_path}/m/")
    code = "import sys, apr; apr.load(sys.argv[1]); print('filelock' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "m"], cwd=ROOT).strip() == b"False"
