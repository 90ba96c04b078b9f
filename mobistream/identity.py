"""An Ed25519 key pair, and the file that holds it."""

import os
import re
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mobistream.errors import ConfigError
from mobistream.files import write_private
from mobistream.ids import id_of

FORMAT = 1


class Identity:
    """Owns a private key. Its `id` is the public key, as text."""

    def __init__(self, private_key: Ed25519PrivateKey) -> None:
        self.private_key = private_key
        self.id = id_of(private_key.public_key().public_bytes_raw())

    @classmethod
    def generate(cls) -> "Identity":
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Identity":
        lines = Path(path).read_text("utf-8-sig", "replace").splitlines()
        text = "\n".join(line.strip() for line in lines if line.strip())
        header = re.match(r"mobistream identity ([0-9]+)\n", text)
        if header and int(header[1]) != FORMAT:
            raise ConfigError(f"{path} has format {header[1]}, which needs a newer mobistream")
        try:
            key = serialization.load_pem_private_key(text.encode(), password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise ConfigError(f"{path} holds no unencrypted Ed25519 private key in PEM form")
        return cls(key)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the key with mode 0600. Raises `FileExistsError` rather than replace another."""
        pem = self.private_key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        try:
            write_private(Path(path), b"mobistream identity %d\n" % FORMAT + pem, replace=False)
        except FileExistsError:
            if Identity.load(path).id != self.id:
                raise FileExistsError(f"{path} already holds another identity") from None

    def __repr__(self) -> str:
        return f"<Identity {self.id}>"
