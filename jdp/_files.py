"""Small private files that are replaced whole or not at all, and that show any damage."""

import hashlib
import json
import os
import re
from pathlib import Path

from jdp._types import Json

# `Path` turns the two slashes of a URL into one.
_URL = re.compile(r"[a-z][a-z0-9+.-]*:/|.*://", re.IGNORECASE)


class Damaged(ValueError):
    """Its text says what is wrong with the file."""


def local_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"{name} must be a path, but it is {path!r}.")
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"{name} must be on a local or mounted file system, not {path!r}: what jdp keeps "
            "there relies on file permissions and locks."
        )
    return Path(path).expanduser().resolve()


def open_private(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(content: Json) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write(path: Path, content: Json) -> None:
    """Once this returns, the content survives a crash. Until then, the old one does."""
    draft = path.with_name(f"{path.name}.draft")
    draft.unlink(missing_ok=True)
    with os.fdopen(open_private(draft), "w") as file:
        json.dump({**content, "checksum": _checksum(content)}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync(path.parent)


def read(path: Path, what: str, newest: int) -> Json:
    """What `write` wrote, if its "format" is at most `newest`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise Damaged("cannot be read")
    if isinstance(version := content.get("format"), int) and version > newest:
        raise ValueError(
            f"{what} has format {version}, but this version of jdp reads formats up to {newest}. "
            "Upgrade jdp-jax to go on with it."
        )
    if content.pop("checksum", None) != _checksum(content):
        raise Damaged("does not match its checksum")
    return content
