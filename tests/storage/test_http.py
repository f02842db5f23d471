"""Reading URLs, against an HTTP server on loopback."""

import io
import pickle
import re
import threading
import zlib
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import apr
from tests.support import Anatomy, assert_same, flipped, raw, weights

MODEL = {f"t{index}": weights(300, 1024, seed=index) for index in range(8)}
OTHER = {name: array + 1 for name, array in MODEL.items()}
VALIDATORS = {
    "etag": lambda version: {"ETag": f'"{version}"'},
    "weak etag": lambda version: {"ETag": f'W/"{version}"'},
    "unquoted etag": lambda version: {"ETag": str(version)},
    "date": lambda version: {"Last-Modified": formatdate(version, usegmt=True)},
}


class Handler(BaseHTTPRequestHandler):
    """Serves `server.folder`. Each request first takes one of `server.faults`: a status, or a mishap."""

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, file = self.server, self.server.folder / urlsplit(self.path).path.lstrip("/")
        server.requests.append((self.command, self.path, self.headers))
        fault = server.faults.pop(0) if server.faults else None
        if fault == "silence":
            server.done.wait()
        if fault in ("drop", "silence") or ("no-head" in self.path and self.command == "HEAD"):
            return None
        if "loop" in self.path:
            return self.answer(302, {"Location": self.path, "Content-Length": 0})
        if fault == 429:
            return self.answer(429, {"Retry-After": 7, "Content-Length": 0})
        if isinstance(fault, int):
            return self.send_error(fault)
        if "refuse" in self.path and self.headers["Range"]:
            return self.send_error(403)
        if not file.is_file():
            return self.send_error(404)
        data = file.read_bytes()
        headers = server.validators(zlib.crc32(data))
        demanded = server.honours_conditions and self.headers["If-Match"]
        if demanded and (demanded != headers["ETag"] or not demanded.startswith('"')):
            return self.send_error(412)
        wanted = server.honours_range and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        body = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        sent = body[: 9 if fault == "cut" else server.longest_reply] if self.command == "GET" else b""
        headers["Content-Length"] = len(sent if wanted and server.admits_cutting else body)
        if wanted:
            headers["Content-Range"] = f"bytes {wanted[1]}-{wanted[2]}/{len(data)}"
        self.answer(206 if wanted else 200, headers)
        if sent:
            server.replies.append(len(sent))
        step = len(sent) // 8 + 1
        for start in range(0, len(sent), step):
            self.wfile.write(sent[start : start + step])
            server.done.wait(0.2 * (fault == "slow"))
        return None

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in ("http_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.replies, server.url = tmp_path, [], f"http://127.0.0.1:{server.server_port}"
        server.honours_range, server.longest_reply, server.admits_cutting = True, None, False
        server.validators, server.honours_conditions = VALIDATORS["etag"], True
        server.faults, server.requests, server.delays, server.done = [], [], [], threading.Event()
        monkeypatch.setattr("apr.storage.http.time", SimpleNamespace(sleep=server.delays.append))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.done.set()
        server.shutdown()


@pytest.fixture
def url(server):
    apr.save(MODEL, server.folder / "m.safetensors", sync=False)
    return f"{server.url}/m.safetensors"


@pytest.mark.parametrize("name", ["m.apr", "m.safetensors", "m.gguf"])
def test_a_whole_model_takes_few_requests(server, name):
    apr.save(MODEL, server.folder / name)
    assert_same(apr.load(f"{server.url}/{name}"), MODEL)
    assert len(server.replies) <= 5


def test_one_tensor_fetches_little_more_than_itself(server, path, keys):
    apr.save(MODEL, path, sign=keys.signer, recipients=keys.alice.public_key, compression="zstd")
    with apr.open(f"{server.url}/model.apr", trust=keys.signer.public_key, identity=keys.alice) as reader:
        assert raw(reader["t3"]) == raw(MODEL["t3"])
    assert len(server.replies) <= 5
    assert sum(server.replies) < MODEL["t3"].nbytes


def test_shards_and_the_command(server, path, run):
    apr.save(MODEL, path, shard_size="4MB")
    assert "OK" in run("verify", f"{server.url}/model.apr?token=secret").stdout
    run("convert", f"{server.url}/model.apr", "copy.apr")
    assert_same(apr.load("copy.apr"), MODEL)
    message = run("inspect", f"{server.url}/absent.apr?token=secret", code=1).stderr
    assert "absent.apr: not found" in message
    message += run("inspect", f"{server.url}/model.apr?refuse=a%2Fb&token=secret", code=1).stderr
    assert "403" in message
    assert "secret" not in message


def test_a_server_that_ignores_range_is_asked_once(server, path):
    apr.save(MODEL, path)
    server.honours_range = False
    assert_same(apr.load(f"{server.url}/model.apr"), MODEL)
    assert len(server.replies) == 1


@pytest.mark.parametrize("admits_cutting", [False, True])
def test_a_short_reply_is_an_error(server, admits_cutting):
    apr.save(MODEL, server.folder / "m.safetensors")
    server.longest_reply, server.admits_cutting = 100_000, admits_cutting
    with pytest.raises(OSError, match=r"m\.safetensors"):
        apr.load(f"{server.url}/m.safetensors")


def test_what_is_fetched_is_checked(server, path):
    data = apr.save_to_bytes(MODEL)
    path.write_bytes(flipped(data, Anatomy(data).chunks_of["t5"][1].start))
    with pytest.raises(apr.ChecksumError, match="t5"):
        apr.load(f"{server.url}/model.apr")


@pytest.mark.parametrize("validator", VALIDATORS)
@pytest.mark.parametrize("honours_conditions", [True, False])
def test_a_file_that_is_replaced_between_two_reads(server, url, validator, honours_conditions):
    server.validators, server.honours_conditions = VALIDATORS[validator], honours_conditions
    with apr.open(url) as reader:
        assert raw(reader["t0"]) == raw(MODEL["t0"])
        assert ("If-Match" in server.requests[-1][2]) == (validator == "etag")
        apr.save(OTHER, server.folder / "m.safetensors", sync=False)
        for holder in (reader, pickle.loads(pickle.dumps(reader))):  # as a cluster's worker gets it
            with pytest.raises(apr.FormatError, match=r"m\.safetensors: it has changed"):
                holder["t5"]


def test_without_a_validator_a_new_size_still_tells(server, url):
    server.validators = lambda _: {}
    with apr.open(url) as reader:
        apr.save(OTHER | {"more": weights(9)}, server.folder / "m.safetensors", sync=False)
        with pytest.raises(apr.FormatError, match="has changed"):
            reader["t5"]


def test_a_file_of_another_protocol_that_is_replaced(path):
    apr.save(MODEL, path, sync=False)
    with apr.open(f"local://{path}", check=False) as reader:
        assert raw(reader["t0"]) == raw(MODEL["t0"])
        apr.save(OTHER, path, sync=False)
        with pytest.raises(apr.FormatError, match="has changed"):
            reader["t5"]


def test_transient_faults_are_retried_with_back_off(server, url):
    server.faults = [503, 429]
    with apr.open(url) as reader:
        assert server.delays == [0.25, 7]
        server.faults, server.delays[:] = [500, 502, "cut", 504], []
        assert raw(reader["t1"]) == raw(MODEL["t1"])
        assert server.delays == [0.25, 0.5, 1, 2]
        server.faults = ["drop"] * 3
        assert raw(reader["t2"]) == raw(MODEL["t2"])
        server.faults = [503] * 99
        with pytest.raises(OSError, match="503 Service Unavailable, after 6 attempts"):
            reader["t3"]


@pytest.mark.parametrize(("status", "words"), [(401, "401 Unauthorized"), (403, "403 Forbidden")])
def test_a_refusal_is_named_and_not_retried(server, url, status, words):
    server.faults = [status] * 99
    with pytest.raises(PermissionError, match=words):
        apr.inspect(url)
    assert not server.delays


def test_a_server_that_refuses_head_and_wants_a_token(server, url):
    server.faults = [403]
    assert_same(apr.load(url, storage_options={"headers": {"Authorization": "Bearer t"}}), MODEL)
    assert {headers["Authorization"] for _, _, headers in server.requests} == {"Bearer t"}


def test_silence_times_out_but_a_slow_reply_does_not(server, url, monkeypatch):
    monkeypatch.setattr("apr.storage.http.SILENCE_SECONDS", 1)
    with apr.open(url) as reader:
        server.faults = ["slow"]  # 1.6 s in all
        assert raw(reader["t1"]) == raw(MODEL["t1"])
        assert not server.delays
        server.faults = ["silence"] * 2
        with pytest.raises(TimeoutError, match="silent"):
            reader["t2"]


def test_proxy_variables(server, url, monkeypatch):
    """The server is its own proxy. A request to a proxy has the whole URL for its path."""
    monkeypatch.setenv("http_proxy", server.url)
    apr.inspect(url)
    assert {path for _, path, _ in server.requests} == {url}
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    apr.inspect(url)
    assert server.requests[-1][1] == "/m.safetensors"


def test_file_objects():
    class Grudging(io.BytesIO):
        def read(self, size=-1):
            return super().read(min(size, 70_000))

    file = Grudging(apr.save_to_bytes(MODEL))
    assert_same(apr.load(file), MODEL)
    assert not file.closed
    with pytest.raises(TypeError, match="binary mode"):
        apr.load(io.StringIO("text"))
    with pytest.raises(TypeError, match="load_from_bytes"):
        apr.load(b"APRN")


def test_a_server_that_hangs_up_on_head_is_read(server, url):
    assert_same(apr.load(f"{url}?no-head"), MODEL)
    assert not server.delays


def test_a_request_timeout_is_retried(server, url):
    server.faults = [None, 408]
    assert_same(apr.load(url), MODEL)


def test_a_redirect_loop_is_named(url):
    with pytest.raises(OSError, match="redirects too many times"):
        apr.load(f"{url}?loop")
