"""The bytes that each token adds to a text.

Working in bytes makes streaming exact and cheap: a piece does not depend on its neighbours, and
Python's UTF-8 decoder knows when a character is whole.
"""

import re
from typing import Any

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as characters from U+0100."""
    visible = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    others = [b for b in range(256) if b not in visible]
    return {chr(b): b for b in visible} | {chr(256 + n): b for n, b in enumerate(others)}


ALPHABET = byte_level_alphabet()


def read_pieces(tokenizer: Any) -> list[bytes]:
    # Decoded after another token, since a tokenizer may drop the space that a text begins with.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    ids = list(range(max(tokenizer.get_vocab().values()) + 1))
    lead, *texts = decode_all(tokenizer, [anchor, *([*anchor, token] for token in ids)])
    names = tokenizer.convert_ids_to_tokens(ids)
    return [piece(text.removeprefix(lead), name) for text, name in zip(texts, names, strict=True)]


def decode_all(tokenizer: Any, lists: list[list[int]]) -> list[str]:
    if tokenizer.is_fast:
        return list(tokenizer.backend_tokenizer.decode_batch(lists, skip_special_tokens=False))
    options = {"clean_up_tokenization_spaces": False, "spaces_between_special_tokens": False}
    return [tokenizer.decode(ids, **options) for ids in lists]


def piece(text: str, name: str) -> bytes:
    """Where the token is only part of a character, its name still says which bytes."""
    if "\ufffd" in text:
        if single := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(single[1])
        if all(character in ALPHABET for character in name):
            return bytes(ALPHABET[character] for character in name)
    return text.encode()
