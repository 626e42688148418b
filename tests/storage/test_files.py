"""The stored format, and the folder that workers share."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.storage import StorageConfig
from baton.storage.files import FileStorage
from baton.storage.nixl import NixlStorage
from baton.storage.record import HEADER, find_fault, seal

MODEL, KEY = b"m" * 16, b"k" * 16
# Format 1, as it was first written. Every later version must open it.
VERSION_1 = (
    b"BATONKV\0\1\0\0\0\0\0\0\0\4\0\0\0\0\0\0\0"
    + MODEL
    + KEY
    + bytes.fromhex("02c4456377b10df2")
    + b"page"
)


def opened(folder, kind=FileStorage, namespace="a", cap=10**6):
    return kind(StorageConfig(folder, namespace * 32, cap, {}))


def key(number):
    return number.to_bytes(16, "little")


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.kv"))


def test_format_1_is_what_is_written_and_opens():
    record = memoryview(bytearray(HEADER.size) + b"page")
    seal(record, MODEL, KEY)
    assert record == VERSION_1
    assert find_fault(memoryview(VERSION_1), len(VERSION_1), MODEL, KEY) is None


def test_no_changed_byte_and_no_other_length_passes():
    for at in set(range(len(VERSION_1))) - set(range(12, 16)):
        changed = bytearray(VERSION_1)
        changed[at] ^= 1
        assert find_fault(memoryview(changed), len(changed), MODEL, KEY), at
    for length in range(len(VERSION_1)):
        assert find_fault(memoryview(VERSION_1), length, MODEL, KEY) == "torn"
    assert find_fault(memoryview(VERSION_1), len(VERSION_1) + 1, MODEL, KEY) == "corrupt"


@pytest.mark.parametrize(
    ("writer", "reader"), [(FileStorage, NixlStorage), (NixlStorage, FileStorage)]
)
def test_both_back_ends_read_the_same_files(tmp_path, writer, reader):
    folder, record = tmp_path / "a [b] *", os.urandom(5000)
    writer, reader = opened(folder, writer), opened(folder, reader)
    writer.write(KEY, memoryview(bytearray(record)))
    for room in 100, 5000, 6000:
        into = memoryview(bytearray(room))
        assert (reader.read(KEY, into), into[:5000]) == (5000, record[:room])
    assert (reader.id, reader.keys(), reader.read(key(1), into)) == (writer.id, [KEY], None)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_the_cap_covers_all_writers_and_spares_what_was_used_and_what_is_not_ours(tmp_path):
    one, other = opened(tmp_path, cap=10_000), opened(tmp_path, namespace="b", cap=10_000)
    (notes := tmp_path / "notes.kv.txt").write_text("mine")
    evicted = []
    for number in range(40):
        evicted += (other if number % 2 else one).write(key(number), memoryview(bytes(1000)))
        assert one.touch(key(0))
        assert stored_bytes(tmp_path) <= 10_000
    kept = one.keys() + other.keys()
    assert sorted(kept + evicted) == sorted(map(key, range(40)))
    assert (one.keys()[-2:], notes.read_text()) == ([key(38), key(0)], "mine")


@pytest.mark.parametrize("count", [b"", b"junk", b"999999999"])
def test_a_wrong_count_of_bytes_costs_no_page(tmp_path, count):
    storage = opened(tmp_path)
    storage.write(key(1), memoryview(b"one"))
    (tmp_path / "bytes").write_bytes(count)
    assert storage.write(key(2), memoryview(b"two")) == []
    assert (tmp_path / "bytes").read_text() == "6"


def test_a_reader_never_sees_a_part_of_a_record(tmp_path):
    def write(value):
        for _ in range(100):
            opened(tmp_path, cap=10**9).write(KEY, memoryview(bytes([value]) * 200_000))

    reader, into, seen = opened(tmp_path), memoryview(bytearray(200_000)), set()
    with ThreadPoolExecutor(2) as threads:
        writes = [threads.submit(write, value) for value in (1, 2)]
        while not all(write.done() for write in writes):
            if (length := reader.read(KEY, into)) is not None:
                seen.add((length, into[0] == into[-1]))
    assert ([write.result() for write in writes], seen) == ([None] * 2, {(200_000, True)})
    assert not list(tmp_path.rglob("*.draft"))
