"""Key files as OpenSSL writes them: PKCS #8 for private keys, SubjectPublicKeyInfo for public ones."""

import os

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from apr.errors import FormatError, UnsupportedError, located
from apr.storage import system
from apr.storage.sinks import FileSink
from apr.text import decode_text


def decode(pem: bytes) -> tuple[str, bytes]:
    """Return a PEM key's kind and its 32 raw bytes. The bytes are empty for an unsupported algorithm."""
    with located("not a key in PEM form"):
        pem = decode_text(pem, "it").encode()
    key: object
    try:
        if b"PRIVATE KEY" in pem:
            key = serialization.load_pem_private_key(pem, password=None)
        else:
            key = serialization.load_pem_public_key(pem)
    except TypeError:
        raise UnsupportedError("the key has a passphrase; remove it with 'openssl pkey'") from None
    except (ValueError, UnsupportedAlgorithm):
        raise FormatError("not a key in PEM form; 'apr keygen' makes one") from None
    algorithm = "Ed25519" if isinstance(key, Ed25519PrivateKey | Ed25519PublicKey) else "X25519"
    if isinstance(key, Ed25519PrivateKey | X25519PrivateKey):
        return f"{algorithm} private", key.private_bytes_raw()
    if isinstance(key, Ed25519PublicKey | X25519PublicKey):
        return f"{algorithm} public", key.public_bytes_raw()
    return type(key).__name__.replace("PrivateKey", " private").replace("PublicKey", " public"), b""


def encode(kind: str, raw: bytes) -> bytes:
    signs, encoding = kind.startswith("Ed25519"), serialization.Encoding.PEM
    if kind.endswith("public"):
        public = Ed25519PublicKey.from_public_bytes(raw) if signs else X25519PublicKey.from_public_bytes(raw)
        return public.public_bytes(encoding, serialization.PublicFormat.SubjectPublicKeyInfo)
    private = Ed25519PrivateKey.from_private_bytes(raw) if signs else X25519PrivateKey.from_private_bytes(raw)
    return private.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def write_new(path: str, pem: bytes, mode: int) -> None:
    """Write a key file. An existing one is never replaced, since a lost key cannot be recovered."""
    descriptor = system.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with FileSink(descriptor, path, sync=True) as sink:
            sink.write_at(0, pem)
    except BaseException:
        system.remove(path)
        raise
