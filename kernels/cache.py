"""Compiled kernels on disk. An entry is whole or absent, and losing one only costs a compile."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

LIMIT_BYTES = 512 * 2**20
_SUFFIX = ".kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_key(*parts: str) -> str:
    """A name for what `parts` determine: the source, the flags, the compiler and the processor."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


class Cache:
    def __init__(self, folder: Path | None = None, limit_bytes: int = LIMIT_BYTES) -> None:
        named = os.environ.get("SHARDLAB_CACHE_DIR")
        self.folder = folder or Path(named or platformdirs.user_cache_dir("shardlab")).expanduser()
        self.limit_bytes = limit_bytes

    def get(self, key: str) -> bytes | None:
        """The entry, unless it is missing, damaged or was written under another key."""
        path = self.folder / (key + _SUFFIX)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        content, checksum = entry[:-_DIGEST_BYTES], entry[-_DIGEST_BYTES:]
        if checksum != _checksum(key, content):
            return None
        with suppress(OSError):
            os.utime(path)  # `trim` keeps what was used last.
        return content

    def put(self, key: str, content: bytes) -> None:
        """Stores an entry if the folder can be written. Call `trim` after a batch of these."""
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # With the entries' suffix, what a killed run leaves behind is trimmed in its turn.
            handle, draft = tempfile.mkstemp(_SUFFIX, "draft-", self.folder)
            try:
                with open(handle, "wb") as file:
                    file.write(content + _checksum(key, content))
                os.replace(draft, self.folder / (key + _SUFFIX))
            finally:
                Path(draft).unlink(missing_ok=True)

    def trim(self) -> None:
        """Removes the least recently used entries until the rest fit the limit."""
        entries = []
        with suppress(OSError):
            for path in self.folder.glob("*" + _SUFFIX):
                with suppress(OSError):  # Another run may be trimming too.
                    status = path.stat()
                    entries.append((status.st_mtime, max(status.st_size, status.st_blksize), path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit_bytes:
                with suppress(OSError):
                    path.unlink()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
