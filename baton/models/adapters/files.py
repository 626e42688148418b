"""An adapter as workers share it: a safetensors file that is named by its content.

It has `MODULE.down` and `MODULE.up` in float32, as [rank, inputs] and [rank, outputs].
"""

import secrets
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from safetensors.torch import load, save

from baton.config.errors import StartupError
from baton.config.host import make_durable
from baton.models.adapters.sites import Pair


def store_adapter(pairs: Mapping[str, Pair], folder: Path) -> str:
    """Returns its digest, which is the file's name."""
    halves = {"down": 0, "up": 1}.items()
    content = save({f"{m}.{half}": pair[n] for m, pair in pairs.items() for half, n in halves})
    digest, draft = sha256(content).hexdigest()[:32], folder / f".{secrets.token_hex(8)}"
    try:
        draft.write_bytes(content)
        make_durable(draft)
        make_durable(draft.replace(folder / digest).parent)
    finally:
        draft.unlink(missing_ok=True)
    return digest


def adapter_bytes(digest: str, folder: Path) -> bytes:
    try:
        content = (folder / digest).read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read the adapter {digest}: {error}") from None
    if sha256(content).hexdigest()[:32] != digest:
        raise StartupError(f"{folder / digest} is damaged")
    return content


def pairs_in(content: bytes) -> dict[str, Pair]:
    tensors = load(content)
    modules = {name.rpartition(".")[0] for name in tensors}
    return {module: (tensors[f"{module}.down"], tensors[f"{module}.up"]) for module in modules}
