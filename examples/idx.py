"""Reads IDX files, the format of MNIST and Fashion-MNIST, gzipped or not."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read(path: Path) -> np.ndarray:
    """The array in an IDX file: a four-byte magic number, the shape, then big-endian values."""
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}.") from error
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in DTYPES:
        raise ValueError(f"{path} is not an IDX file: it starts with {content[:4]!r}.")
    dtype, start = np.dtype(DTYPES[content[2]]), 4 + 4 * content[3]
    if len(content) < start:
        raise ValueError(f"{path} ends inside its header.")
    shape = tuple(np.frombuffer(content[4:start], ">u4").tolist())
    if len(content) - start != (size := math.prod(shape) * dtype.itemsize):
        raise ValueError(
            f"{path} should hold {size} bytes for its shape {shape}, but holds "
            f"{len(content) - start}."
        )
    return (
        np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
    )


def find(folder: Path, name: str) -> Path:
    """The file of this name in a folder, with or without `.gz`."""
    for path in (folder / name, folder / f"{name}.gz"):
        if path.is_file():
            return path
    raise FileNotFoundError(f"{folder} has neither {name} nor {name}.gz.")
