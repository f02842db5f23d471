"""Reading and writing at URLs. Each case runs on fsspec's memory://, and in `make test-slow` on an S3 server.

What is there is read back with fsspec alone, and compared with what the same call writes to a disk.
"""

import errno
import functools
import hashlib
import itertools
import json
import os
import pickle
import shutil
import signal
import threading
import uuid
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

import apr
from apr.security import SigningKey
from apr.storage.store import Store
from tests import tiny
from tests.s3 import KEY, SECRET, s3_server
from tests.support import assert_same, posix_only, python, weights

MODEL = {f"t{index}": weights(8, 64, seed=index) for index in range(3)}
OTHER = {name: array + 1 for name, array in MODEL.items()}
FILES = {"config.json": "{}", "1_Pooling/config.json": "{}"}
# Each way to write, with the name that opens the result.
FORMS = {
    "apr": ("m.apr", {}, "m.apr"),
    "shards": ("m.apr", {"shard_size": 3000}, "m.apr"),
    "gguf": ("m.gguf", {}, "m.gguf"),
    "split": ("m.gguf", {"shard_size": 3000}, "m-00001-of-00003.gguf"),
    "safetensors": ("m [1] #.safetensors", {}, None),
    "folder": ("f/", {"files": FILES}, "f"),
    "sharded folder": ("f/", {"files": FILES, "shard_size": 3000}, "f/"),
}
on_s3 = pytest.mark.parametrize("place", [pytest.param("s3", marks=pytest.mark.slow)], indirect=True)


class Place:
    """A bucket, or a folder in memory."""

    def __init__(self, protocol, server=None):
        self.system, self.server = fsspec.filesystem(protocol, use_listings_cache=False), server
        self.url = f"{protocol}://{uuid.uuid4().hex}"
        self.system.mkdir(self.url)

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def contents(self):
        root = self.system._strip_protocol(self.url)
        return {path[len(root) + 1 :]: self.system.cat_file(path) for path in self.system.find(root)}

    def fill(self, contents):
        for path, data in contents.items():
            self.system.pipe_file(self / path, data)


def contents_of(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(autouse=True)
def uploads(tmp_path, monkeypatch, fixed_clock):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("APR_UPLOAD_DIR", str(tmp_path / "uploads"))
    os.mkdir("local")
    return tmp_path / "uploads"


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, monkeypatch):
    server = request.getfixturevalue("server") if request.param == "s3" else None
    if server:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in server.variables().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.endpoint})
    place = Place(request.param, server)
    yield place
    place.system.rm(place.url, recursive=True)


@pytest.fixture
def model(tmp_path):
    return tiny.write_folder(tmp_path / "Tiny", *tiny.decoder())


def save_both(place, model, form):
    name, options, _ = FORMS[form]
    apr.save(model, f"local/{name}", **options)
    return apr.save(model, place / name, **options)


@pytest.mark.parametrize("form", FORMS)
def test_a_url_gets_the_bytes_that_a_disk_gets(place, form, uploads):
    report = save_both(place, MODEL, form)
    assert place.contents() == contents_of("local")
    first = place / (FORMS[form][2] or FORMS[form][0])
    assert report.destination.rstrip("/") == first.rstrip("/")
    assert_same(apr.load(first), MODEL)
    assert os.listdir(uploads) == []


@pytest.mark.parametrize(
    "forms", [("apr", "shards"), ("gguf", "split"), ("folder", "sharded folder")], ids=lambda pair: pair[1]
)
def test_a_model_is_replaced_as_on_a_disk(place, forms):
    mine = {"f/notes.txt": b"mine", "other.gguf": b"mine"}
    place.fill(mine)
    whole, parts = forms
    for number, form in enumerate((whole, parts, parts, whole, whole)):
        report = save_both(place, (MODEL, OTHER)[number % 2], form)
        assert place.contents() == contents_of("local") | mine
        if number == 3:
            assert "-00002-of-00003" in report.notes[-1]


def test_a_folder_loses_the_files_of_its_old_model(place, model):
    apr.convert(model, place / "f/")
    apr.save(MODEL, place / "f/", files={"config.json": "{}"})
    assert place.contents().keys() == {"f/config.json", "f/model.safetensors"}


@pytest.mark.parametrize("form", ["apr", "shards", "gguf", "folder"])
def test_a_writer(place, form, uploads):
    name, options, first = FORMS[form]

    def write(destination, tensors, fails=False):
        with apr.Writer(destination, **options) as writer:
            for item in tensors.items():
                writer.add_tensor(*item)
            assert not fails

    for destination in (f"local/{name}", place / name):
        write(destination, MODEL)
    with pytest.raises(AssertionError):
        write(place / name, OTHER, fails=True)
    assert place.contents() == contents_of("local")
    assert_same(apr.load(place / first), MODEL)
    assert os.listdir(uploads) == []


def test_a_folder_at_a_url_converts_as_one_on_a_disk(place, model, run):
    apr.convert(model, "local/Tiny/", shard_size=20_000)
    Path("local/Tiny/LICENSE").write_text("Use it.")
    place.fill(contents_of("local"))
    for source, output in (("local/Tiny", "a.gguf"), (place / "Tiny", "b.gguf")):
        run("convert", source, output, "-q", "q8_0")
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()
    assert apr.inspect(place / "Tiny/").files == apr.inspect("local/Tiny").files

    place.system.rm(place.system.glob(place / "Tiny/model-00002-*"))
    assert "1 of its 3 shards are missing" in run("inspect", place / "Tiny", code=1).stderr
    for absent in ("absent", "absent/"):
        assert f"{place / absent}: not found" in run("inspect", place / absent, code=1).stderr


def test_quantize_and_an_importance_matrix(place, model, run):
    apr.convert(model, "local/f.gguf")
    tiny.write_imatrix("local/i.gguf", {"blk.0.attn_q.weight": (np.arange(1, 33, dtype="f4")[None], [1])})
    place.fill(contents_of("local"))
    for folder in ("local", place.url):
        run("quantize", "--imatrix", f"{folder}/i.gguf", f"{folder}/f.gguf", "q4_0")
        run("quantize", "--keep-split", f"{folder}/f.gguf", f"{folder}/k.gguf", "q8_0")
        assert "is the input" in run("quantize", *[f"{folder}/f.gguf"] * 2, "q8_0", code=2).stderr
    assert place.contents() == contents_of("local")
    assert "ggml-model-Q4_0.gguf" in place.contents()


@pytest.mark.parametrize("form", ["apr", "split", "folder"])
def test_an_existing_model_needs_force(place, form, run):
    name, options, first = FORMS[form]
    apr.save(OTHER, "other.apr")
    apr.save(MODEL, place / name, **options)
    command = ["convert", "other.apr", place / name, *["--shard-size", "3000"] * (form == "split")]
    before = place.contents()
    for dry_run in ([], ["--dry-run"]):
        assert "exists; pass --force" in run(*command, *dry_run, code=2).stderr
    run(*command, "--force", "--dry-run")
    assert place.contents() == before
    run(*command, "--force")
    assert_same(apr.load(place / first), OTHER)


def test_an_object_that_appears_during_the_upload_stays(place, run, monkeypatch):
    put = Store.put

    def put_second(*arguments, **options):
        place.fill({"m.apr": b"theirs"})
        put(*arguments, **options)

    apr.save(MODEL, "m.apr")
    monkeypatch.setattr(Store, "put", put_second)
    assert "it appeared while" in run("convert", "m.apr", place / "m.apr", code=1).stderr
    assert place.contents() == {"m.apr": b"theirs"}


def test_other_models_and_the_source_are_not_harmed(place, keys):
    apr.save(MODEL, place / "m.apr", shard_size=3000, sign=keys.signer)
    apr.save(MODEL, place / "f/")
    before = place.contents()
    with pytest.raises(FileExistsError, match=r"is a shard of m\.apr"):
        apr.save(OTHER, place / "m-00001-of-00003.apr")
    with pytest.raises(FileExistsError, match="is a part of the source"):
        apr.convert(place / "f", place / "f/model.safetensors")
    with pytest.raises(apr.SignatureError):
        apr.convert(place / "m.apr", place / "m.apr")
    assert place.contents() == before
    apr.convert(place / "m.apr", place / "m.apr", drop_signature=True)
    assert_same(apr.load(place / "m.apr"), MODEL)
    assert place.contents().keys() == {"m.apr", "f/model.safetensors"}


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize(
    ("place", "form"),
    [
        *(("memory", form) for form in ("gguf", "shards", "split", "sharded folder")),
        *(pytest.param("s3", form, marks=pytest.mark.slow) for form in ("gguf", "split")),
    ],
    indirect=["place"],
)
def test_a_failure_at_any_step_leaves_what_was_there(place, form, replaces, monkeypatch):
    """Between any two steps, where a kill would leave it, the name opens a whole model or none."""
    name, options, first = FORMS[form]
    if replaces:
        apr.save(MODEL, place / name, **options)
    before, steps = place.contents(), []

    def failing(step):
        def wrapper(*arguments, **options):
            steps.append(step)
            if len(steps) == fatal:
                check_whole_or_none()
                raise OSError(errno.EIO, "the network is down")
            return step(*arguments, **options)

        return wrapper

    def check_whole_or_none():
        try:
            found = apr.load(place / first)
        except (FileNotFoundError, apr.FormatError):
            assert form != "gguf" or not replaces
        else:
            assert_same(found, MODEL if np.array_equal(found["t0"], MODEL["t0"]) else OTHER)

    for step in ("put", "move"):
        monkeypatch.setattr(Store, step, failing(getattr(Store, step)))
    for fatal in itertools.count(1):
        steps.clear()
        try:
            apr.save(OTHER, place / name, **options)
            break
        except OSError as error:
            kept = error.strerror.partition("the result is in ")[2]
        assert place.contents() == before, fatal
        assert_same(apr.load(kept if "folder" in form else os.path.join(kept, first)), OTHER)
    assert fatal > 1
    assert_same(apr.load(place / first), OTHER)


def test_old_files_outlive_a_failure_to_put_them_back(monkeypatch):
    place, moves, move = Place("memory"), itertools.count(), Store.move
    url = place / "Meta-Llama-3.1-70B-Instruct-Support-Tuned-Q4_K_M.apr"
    apr.save(MODEL, url, shard_size=3000)
    before = place.contents()

    def move_until_cut_off(*arguments):
        if next(moves) > len(before):
            raise OSError(errno.EIO, "the network is down")
        move(*arguments)

    monkeypatch.setattr(Store, "move", move_until_cut_off)
    with pytest.raises(OSError, match=r"old files are there as \.NAME\.\*\.apr-old"):
        apr.save(OTHER, url, shard_size=3000)
    aside = {name: data for name, data in place.contents().items() if name.endswith(".apr-old")}
    assert {name[1:].rsplit(".", 2)[0]: data for name, data in aside.items()} == before


def test_ctrl_c_during_an_upload_undoes_it(place, monkeypatch, uploads):
    apr.save(MODEL, place / "m.apr", shard_size=3000)
    before, put, started, stopped = place.contents(), Store.put, threading.Event(), threading.Event()
    monkeypatch.setattr("apr.storage.upload.threading", SimpleNamespace(Event=lambda: stopped))

    def put_and_wait(*arguments, **options):
        put(*arguments, **options)
        started.set()
        stopped.wait()

    def progress(done, total):
        if started.is_set():
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "put", put_and_wait)
    with pytest.raises(KeyboardInterrupt):
        apr.save(OTHER, place / "m.apr", shard_size=3000, progress=progress)
    assert place.contents() == before
    assert os.listdir(uploads) == []


def test_one_job_at_a_time_writes_a_url(uploads):
    url = Place("memory") / "m.apr"
    with apr.Writer(url) as writer:
        with pytest.raises(OSError, match="another job on this machine is writing it"):
            apr.save(OTHER, url)
        writer.add_tensor("t0", MODEL["t0"])
    assert_same(apr.load(url), {"t0": MODEL["t0"]})


@posix_only
def test_the_local_folder_is_private_even_if_a_cluster_used_it_last(uploads):
    url = Place("memory") / "m.apr"
    with apr.Writer(url):
        (slot,) = uploads.iterdir()
    slot.mkdir()
    slot.chmod(0o755)
    with apr.Writer(url):
        assert slot.stat().st_mode & 0o777 == 0o700


def test_a_release_grows_as_on_a_disk(place, model, run, uploads):
    mine = {"r/README.md": b"mine", "r/large.bin": bytes(2 << 20)}
    place.fill(mine)
    os.mkdir("local/r")
    for path, data in mine.items():
        Path("local", path).write_bytes(data)
    for recipe in ("q8_0", "q4_0", "q4_0"):
        local = apr.release(model, "local/r", quantize=recipe)
        files = json.loads(run("release", model, place / "r", "-q", recipe, "--json").stdout)["files"]
        assert files == [place / f"r/{os.path.basename(path)}" for path in local]
        assert place.contents() == contents_of("local")
    found = place.contents()
    sums = [line.split() for line in found["r/SHA256SUMS"].decode().splitlines()]
    assert [hashlib.sha256(found[f"r/{name}"]).hexdigest() for _, name in sums] == [each for each, _ in sums]
    assert sum(name.endswith(".gguf") for _, name in sums) == 2

    other = tiny.write_folder(Path("other"), *tiny.decoder(inner=96))
    shutil.copytree(other, model, dirs_exist_ok=True)
    assert f"apr: {place / 'r/Tiny'}" in run("release", model, place / "r", "-q", "q8_0", code=1).stderr
    assert place.contents() == found
    assert os.listdir(uploads) == []


def test_a_release_takes_the_licence_that_a_folder_at_a_url_links(model):
    (model / "README.md").write_text("---\nlicense: other\nlicense_link: Terms.txt\n---\n")
    (model / "Terms.txt").write_text("Use it.")
    place = Place("memory")
    place.fill(contents_of(model))
    apr.release(place.url, "out", quantize="q8_0")
    assert Path("out/Terms.txt").read_text() == "Use it."


def test_a_release_whose_upload_failed_goes_on_from_its_files(place, model, run, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "the network is down")

    apr.release(model, place / "r", quantize="q8_0")
    before = place.contents()
    with monkeypatch.context() as patch:
        patch.setattr(Store, "put", fail)
        assert "Writing" in run("release", model, place / "r", "-q", "q4_0", code=1).stderr
    assert place.contents() == before
    assert "Writing" not in run("release", model, place / "r", "-q", "q4_0").stderr
    for recipe in ("q8_0", "q4_0"):
        apr.release(model, "local/r", quantize=recipe)
    assert place.contents() == contents_of("local")


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        ("https://user:secret@127.0.0.1/m.apr", "cannot write over HTTP"),
        ("hf://owner/name/m.apr", "does not commit to the Hub"),
        ("simplecache::memory://a/m.apr", "chain of protocols"),
        ("memory://user:secret@a/m.apr", "the URL holds credentials"),
        ("memory://a/m.apr?token=secret", "the URL's query"),
        ("memory://user:secret@a/m.bin", "does not tell which format"),
    ],
)
def test_a_url_that_cannot_be_written_is_refused_before_the_source_is_opened(destination, message):
    with pytest.raises(ValueError, match=message) as refusal:
        apr.convert("absent.apr", destination)
    assert "secret" not in str(refusal.value)


@pytest.fixture
def web(tmp_path, monkeypatch):
    """The URL of `local` on a web server that has index pages, with credentials that it ignores."""

    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=tmp_path / "local")) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,)).start()
        yield f"http://user:secret@127.0.0.1:{web.server_port}/{{}}?token=secret".format
        web.shutdown()


def test_credentials_reach_no_message_card_or_metadata(web, model, run):
    apr.convert(model, "local/My Model/", shard_size=20_000)
    apr.save(MODEL, "local/m.apr")
    folder, file = web("My%20Model/"), web("m.apr")
    assert_same(apr.load(folder), apr.load("local/My Model"))
    commands = {
        0: [
            ("convert", folder, "out.gguf"),
            ("convert", folder, "out.apr", "--json"),
            ("release", folder, "out", "-q", "q8_0"),
            ("inspect", folder),
            ("verify", file, "--json"),
        ],
        1: [
            ("diff", folder, file),
            ("verify", web("absent/"), "--json"),
            ("meta", file, "absent"),
            ("meta", file, "--set", "a=1"),
            ("card", file),
            ("convert", folder, "x.gguf", "-q", "q4_0", "--imatrix", file),
        ],
        2: [("sign", file, "--key", file), ("inspect", file, file), ("inspect", "m.apr", f"--trust={file}")],
    }
    for code, listed in commands.items():
        for command in listed:
            assert "secret" not in run(*command, code=code).output, command
    assert not [path for path, data in contents_of(".").items() if b"secret" in data]


def test_shards_and_folders_inside_an_archive():
    for form in ("split", "folder"):
        apr.save(MODEL, f"local/{FORMS[form][0]}", **FORMS[form][1])
    archive = Path(shutil.make_archive("all", "zip", "local")).resolve().as_posix()
    for name in ("m-00002-of-00003.gguf", "f"):
        assert_same(apr.load(f"zip://{name}::file://{archive}"), MODEL)


def test_a_file_system_that_renames(tmp_path):
    for model in (MODEL, OTHER):
        for form in ("shards", "safetensors", "folder"):
            name, options, _ = FORMS[form]
            apr.save(model, f"local/{name}", **options)
            apr.save(model, f"local://{tmp_path.as_posix()}/new/{name}", **options)
        assert contents_of("new") == contents_of("local")


def test_a_file_url_is_guarded_like_its_path(path, run):
    url, signer = path.as_uri(), SigningKey.generate()
    apr.save(MODEL, url, sign=signer)
    for source, destination in ((url, url), (url, path), (path, url)):
        with pytest.raises(apr.SignatureError):
            apr.convert(source, destination)
        assert "--drop-signature" in run("convert", source, destination, "--force", code=1).output
    assert apr.verify(path, trust=signer.public_key).trusted

    path.chmod(0o600)
    private = path.stat().st_mode
    apr.save(OTHER, url)
    assert path.stat().st_mode == private


@on_s3
def test_a_wrong_bucket_is_found_first_and_not_made(place, run):
    wrong = f"{place.url}-wrong"
    for command in (
        ("convert", "absent", f"{wrong}/m.gguf"),
        ("convert", "absent", f"{wrong}/f/", "--dry-run"),
        ("quantize", "absent", f"{wrong}/m.gguf", "q8_0"),
        ("imatrix", "absent", f"{wrong}/i.gguf"),
        ("release", "absent", f"{wrong}/r", "-q", "q8_0"),
    ):
        assert "there is no bucket" in run(*command, code=1).stderr
    with pytest.raises(FileNotFoundError, match="there is no bucket"):
        apr.Writer(f"{wrong}/m.apr")
    assert not place.system.exists(wrong)
    keys_in_url = place.url.replace("://", f"://{KEY}:{SECRET}@")
    for command in (("inspect", f"{keys_in_url}/m.apr"), ("convert", "absent", f"{keys_in_url}/m.apr")):
        message = run(*command, code=2).stderr
        assert "the URL holds credentials" in message
        assert SECRET not in message


@on_s3
def test_a_missing_permission_is_found_first(place):
    if not place.server.checks_permissions:
        pytest.skip("moto's server allows everything")
    apr.save(MODEL, place / "f/")
    bucket = place.url.removeprefix("s3://")
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    place.system.call_s3("put_bucket_policy", Bucket=bucket, Policy=policy)
    reader, stranger = {"anon": True}, {"key": KEY, "secret": "wrong-secret"}
    apr.convert(place / "f", "m.apr", storage_options=reader)
    for options, fault in ((reader, "written"), (stranger, "listed")):
        with pytest.raises(PermissionError, match=f"cannot be {fault}"):
            apr.convert("absent", place / "m.apr", storage_options=options)
    with pytest.raises(PermissionError):
        apr.convert(place / "f", "m.apr", storage_options=stranger)


KILLED_IN_MID_UPLOAD = """
import os, signal, sys, numpy, apr
from apr.storage.store import Store

def put(store, local, path, on_bytes, put=Store.put, **options):
    put(store, local, path, lambda sent: sent and os.kill(os.getpid(), signal.SIGKILL), **options)

Store.put = put
apr.save({"t": numpy.zeros(110 << 20, "u1")}, sys.argv[1])
"""


@on_s3
def test_a_kill_between_two_parts_leaves_the_old_object(place, uploads):
    apr.save(MODEL, place / "m.apr")
    before = place.contents()
    assert python(KILLED_IN_MID_UPLOAD, place / "m.apr", check=False).returncode == -signal.SIGKILL
    assert place.contents() == before
    apr.save({"t": np.ones(110 << 20, "u1")}, place / "m.apr")
    assert apr.load(place / "m.apr")["t"].all()
    assert os.listdir(uploads) == []


@on_s3
def test_a_worker_can_read_a_folder_at_a_url(place):
    apr.save(MODEL, place / "f/", shard_size=3000)
    with apr.open(place / "f") as reader:
        data = pickle.loads(pickle.dumps(reader._open_source().tensors["t2"].data))
    assert data.read() == MODEL["t2"].tobytes()


@pytest.mark.models
def test_jobs_that_run_a_model(run, uploads, torch):
    from tests.decoders import TEXT, save_decoder

    place = Place("memory")
    save_decoder(Path("model"))
    Path("text.txt").write_text(TEXT, "utf-8")
    for folder in ("local", place.url):
        run("imatrix", "model", "text.txt", f"{folder}/i.gguf", "--calibration-tokens", 512)
        assert "pass --force" in run("imatrix", "model", "text.txt", f"{folder}/i.gguf", code=2).stderr
    assert place.contents() == contents_of("local")

    def stop_at_third_layer(done, _):
        if done == 2 and any(uploads.rglob("*.blocks")):
            raise KeyboardInterrupt

    options = {"quantize": "q4_0", "calibration": [TEXT], "calibration_tokens": 512}
    with pytest.raises(KeyboardInterrupt):
        apr.convert("model", place / "m.apr", **options, progress=stop_at_third_layer)
    assert "m.apr" not in place.contents()
    assert "an earlier run had finished 2" in str(apr.convert("model", place / "m.apr", **options))
    assert os.listdir(uploads) == []
