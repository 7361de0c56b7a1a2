"""Encryption for the store."""

import base64
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from aioflow.exceptions import StoreError

if TYPE_CHECKING:
    from cryptography.fernet import Fernet
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

KEY_VARIABLE = "AIOFLOW_SECRET_KEY"


class Vault:
    """Encrypts text for the store. Ciphertext starts with "!", which no JSON does."""

    def __init__(self, home: str | os.PathLike[str]) -> None:
        self.key_file = Path(home) / "secret.key"
        self._given_key = os.environ.get(KEY_VARIABLE, "").strip()

    def encrypt(self, text: str) -> str:
        self._have_key()
        return "!" + self._cipher.encrypt(text.encode("utf-8", "surrogatepass")).decode()

    def decrypt(self, text: str) -> str:
        """Text that is not ciphertext comes back as it is."""
        if not text.startswith("!"):
            return text
        with self._needing_the_key():
            return self._cipher.decrypt(text[1:]).decode("utf-8", "surrogatepass")

    def encrypt_name(self, name: str) -> str:
        """The same name always gives the same text, so that rows can be found by it."""
        self._have_key()
        return base64.b64encode(self._name_cipher.encrypt(name.encode("utf-8", "surrogatepass"), None)).decode()

    def decrypt_name(self, text: str) -> str:
        with self._needing_the_key():
            return self._name_cipher.decrypt(base64.b64decode(text), None).decode("utf-8", "surrogatepass")

    def sign(self, data: bytes) -> bytes:
        return hashlib.blake2b(data, key=self._signing_key, digest_size=32, person=b"signature").digest()

    def key_id(self) -> str:
        """Equal for two vaults only if they have the same key."""
        return self.sign(b"").hex()[:16]

    def _have_key(self) -> None:
        if not self._given_key and "_key" not in vars(self) and not self.key_file.exists():
            self._make_key_file()

    @contextmanager
    def _needing_the_key(self) -> Iterator[None]:
        from cryptography.exceptions import InvalidTag
        from cryptography.fernet import InvalidToken

        try:
            yield
        except (InvalidToken, InvalidTag, FileNotFoundError):
            source = KEY_VARIABLE if self._given_key else self.key_file
            raise StoreError(
                f"A stored secret cannot be decrypted: the key in {source} is missing, or is not the one it was "
                f"written with. Set {KEY_VARIABLE} to that key, or restore {self.key_file}."
            ) from None

    @cached_property
    def _key(self) -> bytes:
        key = self._given_key or self.key_file.read_text().strip()
        # The key may be a phrase that a person chose, so it is stretched.
        return hashlib.pbkdf2_hmac("sha256", key.encode("utf-8", "surrogatepass"), b"aioflow", 50_000)

    @cached_property
    def _signing_key(self) -> bytes:
        try:
            self._have_key()
            return self._key
        except OSError:
            # A home that cannot hold a key still serves. Its process only shares work with no other.
            return os.urandom(32)

    @cached_property
    def _cipher(self) -> "Fernet":
        from cryptography.fernet import Fernet

        return Fernet(base64.urlsafe_b64encode(self._key))

    @cached_property
    def _name_cipher(self) -> "AESSIV":
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        return AESSIV(hashlib.blake2b(b"names", key=self._key).digest())

    def _make_key_file(self) -> None:
        folder = self.key_file.parent
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
            draft.write(os.urandom(32).hex() + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            # Linking never replaces, so processes that race all end up with the first one's key.
            with suppress(FileExistsError):
                os.link(draft.name, self.key_file)
        # The key must outlive a power cut that the rows encrypted with it outlive.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
