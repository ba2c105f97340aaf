"""Whatever the wrapping, a small file cannot ask for much memory, disk or time."""

import lzma
import resource
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib
from functools import reduce
from types import SimpleNamespace

import pytest
from wrapped import PACKINGS, gzipped, tar_of, zip_of

from memtui.readers import limits
from memtui.readers.folders import discover

START = b'{"traceEvents": ['
SPACES = b" " * (8 << 20)


def packed(kind):
    return PACKINGS[kind](START) + PACKINGS[kind](SPACES) * 1000


def huge_dictionary():
    data = bytearray(lzma.compress(START))
    data[16] = 38  # 2 GiB
    data[20:24] = struct.pack("<I", zlib.crc32(data[12:20]))
    return data


def overlapping():
    data = zip_of({"a.json": START + SPACES})
    at, end = data.index(b"PK\1\2"), data.rindex(b"PK\5\6")
    entries = b"".join(data[at:end].replace(b"a.json", b"%06d" % n) for n in range(1000))
    return data[:at] + entries + struct.pack("<4s4xHHII2x", b"PK\5\6", 1000, 1000, len(entries), at)


def header_of(kind, size):
    header = tarfile.TarInfo("a.json")
    header.type, header.size = kind, size
    return gzipped(header.tobuf(tarfile.GNU_FORMAT))


def nested(width, depth):
    def wrap(inner, _):
        return zip_of({f"{n}.zip": inner for n in range(width)})

    return reduce(wrap, range(depth), START + SPACES)


SPARSE = {"GNU.sparse.size": str(1 << 50), "GNU.sparse.map": "0,0"}
BOMBS = {
    **{kind: lambda kind=kind: packed(kind) for kind in PACKINGS},
    "two mild layers": lambda: gzipped(gzipped(START) + gzipped(SPACES[:9000]) * 100_000),
    "empty streams": lambda: gzipped(gzipped(b"") * 2_000_000),
    "many layers": lambda: reduce(lambda data, _: gzipped(data), range(100), START),
    "xz dictionary": huge_dictionary,
    "zstd window": lambda: b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00{",
    "zip": lambda: zip_of({"a.json": SPACES * 10}),
    "bzip2 zip": lambda: zip_of({"a.json": SPACES * 10}, zipfile.ZIP_BZIP2),
    "lzma zip dictionary": lambda: zip_of({"a.json": START}, zipfile.ZIP_LZMA).replace(
        b"\x5d\0\0\x80\0", b"\x5d\0\0\0\x7f"
    ),
    "members that add up": lambda: tar_of({f"{n}.gz": gzipped(SPACES) for n in range(12)}),
    "overlapping members": overlapping,
    "wide nesting": lambda: nested(16, 4),
    "deep nesting": lambda: nested(1, 30),
    "many members": lambda: gzipped(tar_of({"a": b""})[:512] * 60_000),
    "tar in gzip": lambda: header_of(tarfile.REGTYPE, 8 << 30) + gzipped(SPACES) * 1000,
    "long name": lambda: header_of(tarfile.GNUTYPE_LONGNAME, 32 << 20) + gzipped(SPACES) * 4,
    "sparse": lambda: tar_of({"a.json": {"pax_headers": SPARSE}}),
    "old sparse": lambda: tar_of({"a.json": {"type": b"S"}}, tarfile.GNU_FORMAT),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_gets_one_line_under_a_memory_cap(tmp_path, name):
    (path := tmp_path / "odd").write_bytes(BOMBS[name]())
    done = subprocess.run(
        [sys.executable, "-m", "memtui", "summary", path],
        capture_output=True,
        text=True,
        timeout=120,  # against a hang; it is no measure of speed
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "") and str(path) in line
    assert "limit" in line.replace(str(path), "")


def test_members_are_counted_over_all_the_archives_in_a_file(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(limits, "MAX_MEMBERS", 10)
    inner = zip_of({f"{n}.json": START for n in range(6)})
    (path := tmp_path / "a.zip").write_bytes(zip_of({"a": inner, "b": inner}))
    assert "over 10 members" in cli.error("summary", path)
    (tmp_path / "b.json").write_bytes(START)
    assert [each.path for each in discover([tmp_path]).suspects] == [path]


def test_an_archive_does_not_fill_the_disk(tmp_path, monkeypatch, cli):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    (path := tmp_path / "a.zip").write_bytes(zip_of({"a.json": SPACES}))
    assert "TMPDIR" in cli.error("summary", path)
