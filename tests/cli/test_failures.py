"""Exit codes and messages when something outside the model goes wrong."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import apr
from apr.cli.main import COMMANDS, cli
from tests.support import ROOT, posix_only, small_model


def python(*arguments, backend="", **options):
    environment = os.environ | {"APR_BACKEND": backend, "PYTHONPATH": str(ROOT)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, *arguments], env=environment, text=True, check=False, **options)


@pytest.fixture(autouse=True)
def _model(run):
    apr.save(small_model(), "m.apr", sync=False)


@pytest.mark.parametrize(
    ("arguments", "code", "error", "message"),
    [
        *((f"{command} --json", 2, "UsageError", "Missing argument") for command in COMMANDS),
        ("frobnicate --json", 2, "UsageError", "No such command"),
        ("--json inspect m.apr", 2, "UsageError", "No such option"),
        ("inspect --nonsense --json m.apr", 2, "UsageError", "--nonsense"),
        ("convert m.apr n.apr --threads 0 --json", 2, "UsageError", "--threads"),
        ("convert m.apr n.apr -q q9 --json", 2, "UsageError", "q9"),
        ("sign m.apr --key m.apr --json", 1, "FormatError", "not a key"),
        ("inspect absent.apr --json", 1, "FileNotFoundError", "absent.apr: No such file"),
        ("verify absent.apr --json", 1, "FileNotFoundError", "absent.apr: No such file"),
        ("meta m.apr absent --json", 1, "AprError", "no key 'absent'"),
    ],
)
def test_with_json_a_failure_is_one_object(run, arguments, code, error, message):
    result = run(*arguments.split(), code=code)
    failure = json.loads(result.stdout)
    assert (failure["ok"], failure["error"]) == (False, error)
    assert message in failure["message"]
    assert message in result.stderr


def test_a_file_named_like_the_flag_is_not_the_flag(run):
    assert not run("inspect", "--", "--json", code=1).stdout


def test_a_bug_is_json_and_keeps_its_traceback(run, monkeypatch, capsys):
    monkeypatch.setattr("apr.cli.inspect.info_as_json", lambda info: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli(["inspect", "m.apr", "--json"])
    assert json.loads(capsys.readouterr().out)["error"] == "ZeroDivisionError"


def test_a_stray_value_error_is_a_bug_and_not_wrong_usage(monkeypatch):
    monkeypatch.setattr("apr.cli.inspect.info_as_json", lambda info: int("x"))
    with pytest.raises(ValueError, match="invalid literal"):
        cli(["inspect", "m.apr", "--json"])


@pytest.mark.models
@pytest.mark.parametrize("blamed", [None, apr.FormatError("transformers cannot use its model")])
def test_torch_running_out_of_memory_is_said_so(run, monkeypatch, torch, blamed):
    def allocate(*_, **__):
        try:
            torch.empty(1 << 60, dtype=torch.uint8)
        except RuntimeError as error:
            raise blamed or error from None

    monkeypatch.setattr("apr.conversion.convert.unpack_source", allocate)
    expected = f"tried to allocate {1 << 60} bytes"
    assert run("convert", "m.apr", "n.apr", code=1).stderr == f"apr: out of memory: {expected}\n"
    with pytest.raises(MemoryError, match=expected):
        apr.convert("m.apr", "n.apr")


def test_a_second_try_after_a_lack_of_memory_gives_its_own_error():
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(FileNotFoundError):
            apr.load_mmap("missing.apr")


def test_a_name_is_not_taken_for_a_lack_of_memory(run):
    apr.save({"out of memory": np.full((2, 32), np.nan, np.float32)}, "nan.apr", sync=False)
    assert "is nan" in run("convert", "nan.apr", "n.apr", "-q", "q4_0", code=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_is_json(number):
    code = f"""
import signal, apr.cli.convert
signal.signal(signal.SIGINT, signal.default_int_handler)
apr.cli.convert.run_conversion = lambda *_, **__: signal.raise_signal({int(number)})
import apr.__main__"""
    result = python("-c", code, "convert", "m.apr", "n.apr", "--json")
    assert result.returncode == 128 + number
    assert json.loads(result.stdout)["error"] == "Interrupted"


def test_a_wrong_backend_is_wrong_usage():
    result = python("-m", "apr", "inspect", "m.apr", "--json", backend="mmx")
    assert result.returncode == 2
    assert result.stderr == f"apr: {json.loads(result.stdout)['message']}\n"
    assert "mmx" in result.stderr


def test_a_wrong_backend_fails_every_call_of_a_program():
    code = """
import apr
for name in ("backend", "load", "quantize", "backend"):
    try:
        getattr(apr, name)
    except apr.UnsupportedError as error:
        print(error)"""
    assert python("-c", code, backend="mmx").stdout.count("mmx") == 4


@pytest.mark.parametrize("closed", [(1,), (0, 1, 2)])
@posix_only
def test_closed_streams_are_harmless(closed):
    result = python("-m", "apr", "convert", "m.apr", "n.apr", preexec_fn=lambda: list(map(os.close, closed)))
    assert (result.returncode, result.stderr) == (0, "")
    apr.verify("n.apr")


@pytest.mark.parametrize(("arguments", "code"), [("inspect m.apr", 0), ("diff m.apr empty.apr", 1)])
def test_a_reader_that_has_left_does_not_change_the_exit_code(arguments, code):
    apr.save({}, "empty.apr", sync=False)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = python("-m", "apr", *arguments.split(), stdout=pipe)
    assert (result.returncode, result.stderr) == (code, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_lost_to_a_full_disk_is_an_error():
    with open("/dev/full", "wb") as full:
        result = python("-m", "apr", "meta", "m.apr", stdout=full)
    assert (result.returncode, result.stderr) == (1, "apr: <stdout>: No space left on device\n")
