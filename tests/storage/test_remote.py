"""Reading URLs, against an HTTP server on loopback."""

import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import apr
from tests.support import Anatomy, assert_same, flipped, raw, weights

MODEL = {f"t{index}": weights(300, 1024, seed=index) for index in range(8)}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, file = self.server, self.server.folder / self.path.partition("?")[0].lstrip("/")
        if "refuse" in self.path and self.headers["Range"]:
            return self.send_error(403)
        if not file.is_file():
            return self.send_error(404)
        data = file.read_bytes()
        wanted = server.honours_range and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        body = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        sent = body[: server.longest_reply] if self.command == "GET" else b""
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(sent if wanted and server.admits_cutting else body)))
        self.end_headers()
        if sent:
            server.replies.append(len(sent))
        self.wfile.write(sent)
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.replies, server.url = tmp_path, [], f"http://127.0.0.1:{server.server_port}"
        server.honours_range, server.longest_reply, server.admits_cutting = True, None, False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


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
