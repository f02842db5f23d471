"""A signed release: apr checks all of it, and so do openssl and sha256sum by the card's two lines."""

import hashlib
import json
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

import apr
from tests.releases.releases import STEM, blocks, listed, release, write_model
from tests.support import flipped, posix_only

Q8 = f"{STEM}-Q8_0.gguf"


@pytest.fixture(scope="module")
def signed(tmp_path_factory, keys):
    model = write_model(tmp_path_factory.mktemp("signed") / STEM, {"LICENSE": "Terms"})
    return release(model, quantize="q8_0,q4_0", sign=keys / "signer.key")


@pytest.fixture
def out(signed, tmp_path, keys):
    shutil.copy(keys / "signer.pub", tmp_path / "KEY.pub")
    return shutil.copytree(signed, tmp_path / "out")


def flip(path):
    path.write_bytes(flipped(path.read_bytes(), path.stat().st_size // 2))


def swap_with_its_checksum(out):
    old, _ = hashlib.sha256((out / Q8).read_bytes()).hexdigest(), flip(out / Q8)
    new = hashlib.sha256((out / Q8).read_bytes()).hexdigest()
    (out / "SHA256SUMS").write_bytes((out / "SHA256SUMS").read_bytes().replace(old.encode(), new.encode()))


def other_key(out):
    (out.parent / "KEY.pub").write_bytes(apr.security.SigningKey.generate().public_key.to_pem())


FAULTS = {
    "model": (lambda out: flip(out / Q8), "another checksum"),
    "card": (lambda out: flip(out / "README.md"), "another checksum for 'README.md'"),
    "licence": (lambda out: flip(out / "LICENSE"), "another checksum for 'LICENSE'"),
    "model and list": (swap_with_its_checksum, "altered since"),
    "signature": (lambda out: flip(out / "SHA256SUMS.sig"), "another key"),
    "short signature": (lambda out: (out / "SHA256SUMS.sig").write_bytes(b"x"), "another key"),
    "other key": (other_key, "another key"),
    "no model": (lambda out: (out / Q8).unlink(), "it lacks"),
    "no card": (lambda out: (out / "README.md").unlink(), "it lacks 'README.md'"),
    "no signature": (lambda out: (out / "SHA256SUMS.sig").unlink(), "not signed"),
    "no list": (lambda out: (out / "SHA256SUMS").unlink(), "not signed"),
}


def test_the_signature_is_plain_ed25519_over_a_list_of_every_file(out, keys, run):
    key = load_pem_public_key((keys / "signer.pub").read_bytes())
    key.verify((out / "SHA256SUMS.sig").read_bytes(), (out / "SHA256SUMS").read_bytes())
    assert listed(out) == {Q8, f"{STEM}-Q4_0.gguf", "README.md", "LICENSE"}

    info = apr.verify(out, trust=[keys.other_signer.public_key, keys / "signer.pub"])
    assert (info.trusted, info.signer) == (True, keys.signer.public_key.fingerprint)
    assert info.files == {name: (out / name).stat().st_size for name in listed(out)}
    assert json.loads(run("verify", "out", "--trust", "KEY.pub", "--json").stdout)["trusted"]
    assert "not checked" in run("verify", "out").stdout
    assert not apr.verify(out).trusted


@pytest.mark.parametrize("fault", FAULTS)
def test_apr_finds_every_fault(out, run, fault):
    change, message = FAULTS[fault]
    change(out)
    assert message in run("verify", "out", "--trust", "KEY.pub", code=1).stderr
    with pytest.raises(apr.AprError, match=message):
        apr.verify(out, trust=out.parent / "KEY.pub")


@posix_only
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_the_card_s_two_lines_find_every_fault(out, fault):
    (lines,) = (block for block in blocks(out) if block.startswith("openssl"))
    assert [line.split()[0] for line in lines.splitlines()] == ["openssl", "sha256sum"]
    if fault:
        FAULTS[fault][0](out)
    done = subprocess.run(["sh", "-c", lines], cwd=out, capture_output=True, check=False)
    assert (done.returncode == 0) == (fault is None), done


@pytest.mark.parametrize("added", ["more.gguf", "config.json", ".hidden", "sub/x", ".cache/x"])
def test_an_added_file_is_a_fault(out, keys, added):
    for usual in (".gitattributes", ".cache/huggingface/download"):  # The Hub and its client add these.
        (out / usual).parent.mkdir(parents=True, exist_ok=True)
        (out / usual).touch()
    assert apr.verify(out, trust=keys / "signer.pub").trusted
    (out / added).parent.mkdir(exist_ok=True)
    (out / added).touch()
    with pytest.raises(apr.SignatureError, match=f"does not cover '{added.partition('/')[0]}'"):
        apr.verify(out, trust=keys / "signer.pub")


def test_without_a_key_the_checksums_are_checked_as_people_save_them(out):
    lines = (out / "SHA256SUMS").read_text().splitlines()
    saved = "\ufeff" + "".join(f"{line[:64].upper()} *{line[66:]}\r\n\r\n" for line in lines)
    (out / "SHA256SUMS").write_bytes(saved.encode())
    assert len(apr.verify(out).files) == len(lines)
    flip(out / Q8)
    with pytest.raises(apr.ChecksumError, match=Q8):
        apr.verify(out)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "lists no file"), ("abc  x\n", "line 1"), (f"{'0' * 64}  ../KEY.pub\n", r"lacks '\.\./KEY\.pub'")],
)
def test_a_bad_list_is_named(out, text, message):
    (out / "SHA256SUMS").write_text(text)
    with pytest.raises(apr.FormatError, match=message):
        apr.verify(out)


def test_a_model_s_folder_is_still_checked_as_a_model(tmp_path, keys):
    model = write_model(tmp_path / STEM, {"SHA256SUMS": "", "small.gguf": ""})
    assert apr.verify(model).format == "huggingface"
    with pytest.raises(apr.SignatureError, match="not signed"):
        apr.verify(model, trust=keys / "signer.pub")


def test_a_user_with_a_key_is_led_to_the_release(out, run, keys):
    import fsspec

    fsspec.filesystem("memory").put(str(out), url := f"memory://{out.parent.name}", recursive=True)
    for place in (f"out/{Q8}", url, "hf://owner/name"):
        assert "local copy of its whole folder" in run("verify", place, "--trust", "KEY.pub", code=1).stderr
    key = keys / "signer.key"
    assert "apr release" in run("convert", f"out/{Q8}", "m.gguf", "--sign", key, code=2).stderr
    assert "apr release" in run("sign", f"out/{Q8}", "--key", key, code=1).stderr


def test_a_later_run_signs_again_or_is_refused(tmp_path, keys):
    out = release(model := write_model(tmp_path / STEM), quantize="q8_0")
    release(model, quantize="q8_0", sign=keys.signer)
    with pytest.raises(apr.SignatureError, match="sign it again"):
        release(model, quantize="q4_0", force=True)
    assert len(apr.verify(out, trust=keys / "signer.pub").files) == 2

    (out / "README.md").write_text("Mine")
    (out / "notes.txt").write_text("Private")
    with pytest.warns(UserWarning, match=r"unsigned files: 'notes\.txt'"):
        release(model, quantize="q4_0", sign=keys.other_signer)
    (out / "notes.txt").unlink()
    files = apr.verify(out, trust=keys / "other_signer.pub").files
    assert set(files) == {Q8, f"{STEM}-Q4_0.gguf", "README.md", "README.apr.md"}

    (out / "SHA256SUMS").write_text("Mine")
    with pytest.raises(FileExistsError, match="signing needs its name"):
        release(model, quantize="q8_0", sign=keys.signer, force=True)
