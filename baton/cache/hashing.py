"""The one chained hash that names a page in the cache, in Redis and in the router."""

import struct
from collections.abc import Sequence
from hashlib import sha256

from baton.protos.member_pb2 import PageFormat

HASH_BYTES = 16


def link(parent: bytes, tag: bytes, content: bytes) -> bytes:
    """Each kind of content has its own tag, so that no salt can pass for tokens."""
    return sha256(parent + tag + b"\0" + content).digest()[:HASH_BYTES]


class PageHasher:
    def __init__(self, page_format: PageFormat) -> None:
        self.page_size = page_format.page_size
        self._page = struct.Struct(f"<{self.page_size}I")
        self._root = b""
        for name, value in format_fields(page_format).items():
            self._root = link(self._root, name.encode(), value.encode())

    def extend(self, hashes: list[bytes], tokens: Sequence[int], salt: str) -> list[bytes]:
        """Appends the hashes of the whole pages of `tokens` that `hashes` does not cover yet."""
        size = self.page_size
        parent = hashes[-1] if hashes else link(self._root, b"salt", salt.encode())
        for start in range(len(hashes) * size, len(tokens) - size + 1, size):
            parent = link(parent, b"tokens", self._page.pack(*tokens[start : start + size]))
            hashes.append(parent)
        return hashes


def format_fields(page_format: PageFormat) -> dict[str, str]:
    return {f.name: str(getattr(page_format, f.name)) for f in PageFormat.DESCRIPTOR.fields}


def mismatch(theirs: PageFormat, ours: PageFormat) -> str:
    """Names each field that keeps two workers from sharing pages. Empty if they can."""
    own = format_fields(ours)
    return "; ".join(
        f"{name} is {value}, not {own[name]}"
        for name, value in format_fields(theirs).items()
        if value != own[name]
    )
