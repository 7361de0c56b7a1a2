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
# Longer text is encrypted in pieces of so many characters, since one call into C holds up every thread.
_PIECE = 2**18


class Vault:
    """Encrypts text for the store. Ciphertext starts with "!", which no JSON does."""

    def __init__(self, home: str | os.PathLike[str]) -> None:
        self.key_file = Path(home) / "secret.key"
        self._given_key = os.environ.get(KEY_VARIABLE, "").strip()

    def encrypt(self, text: str) -> str:
        self._have_key()
        pieces = (text[at : at + _PIECE].encode("utf-8", "surrogatepass") for at in range(0, len(text) or 1, _PIECE))
        return "".join(["!" + self._cipher.encrypt(piece).decode() for piece in pieces])

    def decrypt(self, text: str) -> str:
        """Text that is not ciphertext comes back as it is."""
        if not text.startswith("!"):
            return text
        with self._needing_the_key():
            return "".join([self._cipher.decrypt(token).decode("utf-8", "surrogatepass") for token in _tokens(text)])

    def encrypt_name(self, name: str) -> str:
        """The same name always gives the same text, so that rows can be found by it."""
        self._have_key()
        return base64.b64encode(self._name_cipher.encrypt(name.encode("utf-8", "surrogatepass"), None)).decode()

    def decrypt_name(self, text: str) -> str:
        with self._needing_the_key():
            return self._name_cipher.decrypt(base64.b64decode(text), None).decode("utf-8", "surrogatepass")

    def encrypt_message(self, data: bytes, label: bytes) -> bytes:
        """For another process. It can be read only with the same key and label, and only if it is unchanged."""
        return self._message_cipher.encrypt(data, [label])

    def decrypt_message(self, data: bytes, label: bytes) -> bytes:
        with self._needing_the_key():
            return self._message_cipher.decrypt(data, [label])

    def key_id(self) -> str:
        """Equal for two vaults only if they have the same key."""
        return hashlib.blake2b(key=self._sharing_key, digest_size=8, person=b"key id").hexdigest()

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
    def _sharing_key(self) -> bytes:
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

    @cached_property
    def _message_cipher(self) -> "AESSIV":
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        return AESSIV(hashlib.blake2b(b"messages", key=self._sharing_key).digest())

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


def _tokens(ciphertext: str) -> Iterator[str]:
    start = 1
    while (end := ciphertext.find("!", start)) > 0:
        yield ciphertext[start:end]
        start = end + 1
    yield ciphertext[start:]
