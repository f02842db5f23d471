"""Keys for signing and encrypting. Wherever one is taken, so is the path of its PEM file."""

from apr.security.keys import Identity, Recipient, SigningKey, VerifyingKey

__all__ = ["Identity", "Recipient", "SigningKey", "VerifyingKey"]
