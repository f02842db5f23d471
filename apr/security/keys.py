"""The four kinds of key, and the sets of them that opening and saving take.

The cryptographic libraries are imported where they are used, since most models need none.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from apr.errors import DecryptionError, SignatureError, UsageError, check_limit, located

KEY_SIZE = 32
MAX_RECIPIENTS = 256
_LARGEST_KEY_FILE = 1 << 16


class _RawKey:
    _kind: ClassVar[str]
    _role: ClassVar[str]

    def __init__(self, raw: bytes) -> None:
        if not isinstance(raw, bytes) or len(raw) != KEY_SIZE:
            raise UsageError(f"{type(self).__name__} takes {KEY_SIZE} bytes; use .load() for a PEM file")
        self._raw = raw

    @classmethod
    def from_pem(cls, text: str | bytes) -> Self:
        """Parse a key from PEM text."""
        from apr.security import pem

        kind, raw = pem.decode(text.encode() if isinstance(text, str) else text)
        if kind != cls._kind:
            raise UsageError(f"this is an {kind} key, but {cls._role} is needed")
        return cls(raw)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a key from a PEM file."""
        name = os.fspath(path)
        if "-----BEGIN" in name:  # An OSError would print the secret as a file name.
            raise UsageError(f"this is the text of a key, not its path; use {cls.__name__}.from_pem()")
        with open(name, "rb") as file, located(name):
            try:
                return cls.from_pem(file.read(_LARGEST_KEY_FILE))
            except ValueError as error:
                raise UsageError(f"{name}: {error}") from None

    def to_pem(self) -> bytes:
        """Return the key as PEM text."""
        from apr.security import pem

        return pem.encode(self._kind, self._raw)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a new PEM file, with mode 0600 for a private key. An existing file is never replaced."""
        from apr.security import pem

        pem.write_new(os.fspath(path), self.to_pem(), 0o600 if self._kind.endswith("private") else 0o666)

    @classmethod
    def _from_option(cls, option: object) -> Self:
        if isinstance(option, cls):
            return option
        if isinstance(option, str | os.PathLike):
            return cls.load(option)
        found = f"an {option._kind} key" if isinstance(option, _RawKey) else type(option).__name__
        raise TypeError(f"got {found}, but {cls._role} is needed, as a {cls.__name__} or a path")

    @classmethod
    def _all_from_option(cls, option: object, keyword: str) -> tuple[Self, ...]:
        if option is None:
            return ()
        several = isinstance(option, Iterable) and not isinstance(option, str | bytes)
        items: Any = option if several else [option]
        keys = tuple(dict.fromkeys(cls._from_option(item) for item in items))
        if not keys:  # An empty list must not turn the protection off.
            raise UsageError(f"{keyword} is empty; give at least one key, or leave it out")
        return keys

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._raw == other._raw

    def __hash__(self) -> int:
        return hash((self._kind, self._raw))


class _PublicKey(_RawKey):
    def __bytes__(self) -> bytes:
        return self._raw

    @property
    def fingerprint(self) -> str:
        """The key's short name: 'SHA256:', then the first 16 bytes of its SHA-256, in hex."""
        import hashlib

        return f"SHA256:{hashlib.sha256(self._raw).hexdigest()[:32]}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.fingerprint}>"


class _PrivateKey(_RawKey):
    @classmethod
    def generate(cls) -> Self:
        """Generate a random key."""
        return cls(os.urandom(KEY_SIZE))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} (secret)>"


class VerifyingKey(_PublicKey):
    """An Ed25519 public key, for `trust=`."""

    _kind = "Ed25519 public"
    _role = "a verifying key (Ed25519 public: the .pub file of 'apr keygen')"


class SigningKey(_PrivateKey):
    """An Ed25519 private key, for `sign=`."""

    _kind = "Ed25519 private"
    _role = "a signing key (Ed25519 private: the .key file of 'apr keygen')"

    @property
    def public_key(self) -> VerifyingKey:
        """The key that checks this one's signatures."""
        from nacl.bindings import crypto_sign_seed_keypair

        return VerifyingKey(crypto_sign_seed_keypair(self._raw)[0])


class Recipient(_PublicKey):
    """An X25519 public key, for `recipients=`."""

    _kind = "X25519 public"
    _role = "a recipient's key (X25519 public: the .pub file of 'apr keygen --encryption')"


class Identity(_PrivateKey):
    """An X25519 private key, for `identity=`."""

    _kind = "X25519 private"
    _role = "an identity (X25519 private: the .key file of 'apr keygen --encryption')"

    @property
    def public_key(self) -> Recipient:
        """The key that others encrypt to."""
        from nacl.bindings import crypto_scalarmult_base

        return Recipient(crypto_scalarmult_base(self._raw))


def _checked_password(password: object) -> str | None:
    if password is None:
        return None
    if not isinstance(password, str):
        raise TypeError(f"password must be a string, not {type(password).__name__}")
    if not password:
        raise UsageError("the password is empty")
    if any("\ud800" <= character <= "\udfff" for character in password):
        raise UsageError("the password is not valid Unicode text")
    return password


@dataclass(frozen=True)
class Keyring:
    """The keys that a reader was given."""

    trust: tuple[VerifyingKey, ...] = ()
    password: str | None = field(default=None, repr=False)
    identities: tuple[Identity, ...] = ()

    @classmethod
    def of(cls, trust: object, password: object, identity: object) -> "Keyring":
        return cls(
            VerifyingKey._all_from_option(trust, "trust"),
            _checked_password(password),
            Identity._all_from_option(identity, "identity"),
        )

    @property
    def decrypts(self) -> bool:
        return self.password is not None or bool(self.identities)

    def check_protection(self, *, signed: bool, encrypted: bool) -> None:
        """Refuse a file without the protection that these keys imply: it may have been swapped."""
        if self.trust and not signed:
            raise SignatureError("it is not signed, so no trusted key vouches for it")
        if self.decrypts and not encrypted:
            raise DecryptionError("it is not encrypted, yet a password or an identity was given")

    def check_unprotected(self) -> None:
        """Refuse these keys for a format that can hold neither a signature nor encryption."""
        if self.trust:
            raise SignatureError(
                "it is not signed itself, since its format has no place for that. "
                "To check a signed release, run apr verify on a local copy of its whole folder"
            )
        self.check_protection(signed=False, encrypted=False)


@dataclass(frozen=True)
class Protection:
    """The keys that a writer was given."""

    signer: SigningKey | None = None
    password: str | None = field(default=None, repr=False)
    recipients: tuple[Recipient, ...] = ()

    @classmethod
    def of(cls, sign: object, password: object, recipients: object) -> "Protection":
        if password is not None and recipients is not None:
            raise UsageError("a file is encrypted by a password or for recipients, not both")
        readers = Recipient._all_from_option(recipients, "recipients")
        check_limit("the number of recipients", len(readers), MAX_RECIPIENTS)
        return cls(
            None if sign is None else SigningKey._from_option(sign), _checked_password(password), readers
        )

    @property
    def encrypts(self) -> bool:
        return self.password is not None or bool(self.recipients)
