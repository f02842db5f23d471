"""Keys, passwords and cards as editors save them."""

from pathlib import Path

import pytest

import apr
from apr.security import Identity, Recipient, SigningKey, VerifyingKey
from tests.support import weights

README = "---\nlicense: mit\n---\n\n# Café\n\nOne.\nTwo.\n"
SAVED_AS = [("utf-8", "\r"), ("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-8-sig", "\r")]
KEYS = [SigningKey, VerifyingKey, Identity, Recipient]


def write(path, text, encoding, end="\n"):
    Path(path).write_bytes(text.replace("\n", end).encode(encoding))
    return path


@pytest.fixture(autouse=True)
def _models(run, quick_passwords):
    apr.save({"w": weights(2)}, "m.apr", sync=False)
    apr.save({"w": weights(2)}, "locked.apr", password="café", sync=False)


@pytest.mark.parametrize(("encoding", "end"), SAVED_AS)
def test_line_ends_and_a_byte_order_mark_are_harmless(run, encoding, end):
    for kind in KEYS:
        key = kind(bytes(range(32)))
        assert kind.load(write("key", key.to_pem().decode(), encoding, end)) == key
    run("verify", "locked.apr", "--password-file", write("password", "café\na note\n", encoding, end))
    run("card", "m.apr", "--set", write("README.md", README, encoding, end))
    card = apr.inspect("m.apr").metadata.model_card
    assert (card.license, card.name, card.description) == ("mit", "Café", "One.\nTwo.")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("kind", KEYS)
def test_a_key_in_another_encoding_is_not_called_lost(kind, encoding):
    with pytest.raises(apr.FormatError, match=r"^key: .*not UTF-8") as caught:
        kind.load(write("key", kind(bytes(32)).to_pem().decode(), encoding))
    assert "keygen" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "encoding"), [("café\n", "cp1252"), ("cafe\n", "utf-16"), ("cafe\n", "utf-16-le")]
)
def test_a_password_or_a_card_in_another_encoding_is_named(run, text, encoding):
    write("file", text, encoding)
    for arguments, code in [
        ("verify locked.apr --password-file file", 2),
        ("convert m.apr n.apr --new-password-file file", 2),
        ("card m.apr --set file", 1),
    ]:
        message = run(*arguments.split(), code=code).stderr
        assert message.startswith("apr: file: ")
        assert "not UTF-8" in message


def test_a_folder_with_only_the_files_of_macos_counts_as_empty(run):
    Path("out").mkdir()
    for name in (".DS_Store", "._model.safetensors"):
        Path("out", name).write_bytes(b"\0\5\x16\7")
    run("convert", "m.apr", "out/")
    assert list(apr.load("out")) == ["w"]
    assert "--force" in run("convert", "m.apr", "out/", code=2).stderr
