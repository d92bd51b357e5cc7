"""Object code on disk. A missing, damaged or unwritable entry costs a compile and nothing else."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    configured = os.environ.get("ANYOPS_CACHE_DIR")
    return Path(configured) if configured else platformdirs.user_cache_path("anyops")


def _compute_digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read_entry(key: str) -> bytes | None:
    try:
        content = (get_cache_directory() / key).read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if digest == _compute_digest(key, code) else None


def write_entry(key: str, code: bytes) -> None:
    """Write atomically, since other processes may be reading or writing the same entry."""
    directory = get_cache_directory()
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, delete_on_close=False) as file:
            file.write(_compute_digest(key, code) + code)
            file.close()
            os.replace(file.name, directory / key)
