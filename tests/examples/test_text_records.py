import gzip

import pytest
from text_records import UnreadableText, read_records

TEXT = "Café one\n  indented\n\n \t\n“two” 100%\n%\nthree\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (path := tmp_path / "text.txt").write_bytes(content)
        return read_records(path, **options)

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n", "  \n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_ends_change_no_record(read, encoding, newline):
    content = ("\ufeff" + TEXT.replace("\n", newline)).encode(encoding)
    assert read(content) == ["Café one", "indented", "“two” 100%", "%", "three"]
    assert read(content, separator="") == ["Café one\n  indented", "“two” 100%\n%\nthree"]
    assert read(content, separator="%") == ["Café one\n  indented\n\n\n“two” 100%", "three"]


def test_only_line_ends_split_a_record(read):
    assert read("a\x0cb\u2028c\x85d".encode()) == ["a\x0cb\u2028c\x85d"]


def test_joined_files_pasted_spaces_and_composed_accents(read):
    assert read("\ufeffa\xa0b\r\n\ufeffe\u0301\r\n\x1a".encode()) == ["a b", "é"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_named_encoding(read, encoding):
    assert read(TEXT.encode(encoding), encoding=encoding) == read(TEXT.encode())


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"", {}, "empty"),
        (b"\xef\xbb\xbf \r\n\r\n", {"separator": "%"}, "blank"),
        (b"one\r\ncaf\xe9\r\n", {}, "line 2: byte 0xe9 .* cp1252"),
        ("plain".encode("utf-16-le"), {}, "UTF-16 with no byte-order mark"),
        (TEXT.encode("utf-16-be"), {}, "UTF-16 with no byte-order mark"),
        (TEXT.encode("utf-16")[:-1], {}, "not valid utf-16"),
        (gzip.compress(b"text", mtime=0), {}, "gzip"),
        (b"{\\rtf1 text}", {}, "RTF"),
        (b"one\ntwo", {"separator": "%"}, "no line that is just '%'"),
        (b"one", {"encoding": "klingon"}, "no text encoding 'klingon'"),
    ],
)
def test_the_cause_is_named(read, content, options, cause):
    with pytest.raises(UnreadableText, match=cause):
        read(content, **options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UnreadableText, match=r"absent\.txt: No such file"):
        read_records(tmp_path / "absent.txt")
