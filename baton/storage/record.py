"""A stored page: a header, then the page's bytes. docs/cache.md describes the format."""

import struct
from typing import Literal

from xxhash import xxh3_64_intdigest

MAGIC = b"BATONKV\0"
FORMAT_VERSION = 1
# Magic, version, the page's length, the model's fingerprint, the page's hash, its checksum.
HEADER = struct.Struct("<8sI4xQ16s16sQ")
# The magic and the version stay where they are in every later format.
LEAD = struct.Struct("<8sI")

Fault = Literal["torn", "corrupt", "foreign", "newer"]


def seal(record: memoryview, fingerprint: bytes, page_hash: bytes) -> None:
    page = record[HEADER.size :]
    checksum = xxh3_64_intdigest(page)
    HEADER.pack_into(record, 0, MAGIC, FORMAT_VERSION, len(page), fingerprint, page_hash, checksum)


def find_fault(
    record: memoryview, length: int, fingerprint: bytes, page_hash: bytes
) -> Fault | None:
    """`record` has the size that is right, and holds the start of one of this length."""
    magic, version, size, made_for, named, checksum = HEADER.unpack_from(record)
    if length >= LEAD.size and magic != MAGIC:
        return "foreign"
    if length >= LEAD.size and version > FORMAT_VERSION:
        return "newer"
    if length >= HEADER.size and (made_for, named) != (fingerprint, page_hash):
        return "foreign"
    if length < len(record):
        return "torn"
    whole = version == FORMAT_VERSION and length == len(record) == HEADER.size + size
    return None if whole and checksum == xxh3_64_intdigest(record[HEADER.size :]) else "corrupt"
