"""The IDX reader of the Fashion-MNIST example."""

import gzip

import idx
import pytest

SHORTS = bytes.fromhex("00000b02 00000002 00000001 0102 ffff")


@pytest.mark.parametrize(("name", "pack"), [("x", bytes), ("x.gz", gzip.compress)])
def test_reads_big_endian_values(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(SHORTS))
    array = idx.read(idx.find(tmp_path, "x"))
    assert array.tolist() == [[258], [-1]]
    assert array.dtype.isnative


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file"),
        (b"<html>", "not an IDX file"),
        (SHORTS[:9], "inside its header"),
        (SHORTS[:-1], "should hold 4 bytes .* but holds 3"),
        (SHORTS + b"\0", "but holds 5"),
        (gzip.compress(SHORTS)[:-9], "damaged gzip"),
    ],
    ids=["empty", "page", "header", "short", "long", "gzip"],
)
def test_names_a_bad_file(tmp_path, content, message):
    (tmp_path / "x").write_bytes(content)
    with pytest.raises(ValueError, match=f"x .*{message}"):
        idx.read(tmp_path / "x")


def test_names_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"neither x nor x\.gz"):
        idx.find(tmp_path, "x")
