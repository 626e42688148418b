"""The entry point of deploy/compose.yaml: `python -m baton.cli.container ROLE | redis-server ...`.

Compose gives every replica the same settings, and has no way to make a secret. So the containers
settle both among themselves, through files in the volumes that they share.
"""

import fcntl
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, cast, get_args
from urllib.parse import quote

from baton.cli import main as cli
from baton.config.devices import gpu_ids, wants_gpu
from baton.config.errors import StartupError
from baton.config.flags import FLAGS, convert, option, variable_name
from baton.config.logs import configure_logs, hold_logs
from baton.config.mesh import Mesh
from baton.config.settings import Role, Settings

log = logging.getLogger("baton.cli.container")

# Under $SECRETS_DIR. Each folder is a volume, which only those who need it have.
SECRET_FILES = {
    "redis_password": "redis/password",
    "cluster_token": "cluster/token",
    "api_key": "router/api-key",
    "admin_api_key": "router/admin-api-key",
}
NO_KEY = "none"
COUNTS = {
    "prefill_workers": "PREFILL_WORKERS",
    "decode_workers": "DECODE_WORKERS",
    "tokenizer_worker_num": "--scale tokenizer=N",
}
ADDRESSES = {
    "host": "PUBLISH_ADDRESS",
    "port": "HTTP_PORT",
    "grpc_port": "GRPC_PORT",
    "grpc_mode": "GRPC_PORT",
}


def folder(variable: str) -> Path:
    if not os.environ.get(variable):
        raise StartupError(f"{variable} must name a folder that the containers share")
    return Path(os.environ[variable])


def kept_secret(name: str) -> str:
    """Several containers may make one at once. The first link wins, and is to a whole file."""
    path = folder("SECRETS_DIR") / SECRET_FILES[name]
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                print(secrets.token_hex(32), file=draft, flush=True)
                os.fsync(draft)
                with suppress(FileExistsError):
                    os.link(draft.name, path)
                    log.info("made the secret %s", path)
        text = path.read_text("utf-8-sig", "surrogateescape").strip()
    except OSError as error:
        raise StartupError(f"cannot keep a secret in {path}: {error.strerror}") from None
    if not text:  # An empty key would be taken for none.
        raise StartupError(f"{path} is empty; delete it, and the next start makes another")
    return text


def with_secrets(role: str, settings: Settings) -> Settings:
    names = ["cluster_token", *["api_key", "admin_api_key"] * (role == "router")]
    found: dict[str, Any] = {name: getattr(settings, name) or kept_secret(name) for name in names}
    if found.get("api_key") == NO_KEY:
        log.warning("the API key is `%s`, so clients need no key", NO_KEY)
        found["api_key"] = None
    url = settings.redis_url or f"redis://:{quote(redis_password(), safe='')}@redis:6379"
    return replace(settings, redis_url=url, **found)


def redis_password() -> bytes:
    return os.fsencode(os.environ.get("REDIS_PASSWORD") or kept_secret("redis_password"))


def run_redis(command: list[str]) -> NoReturn:
    """Given `-`, it reads settings from its input, which unlike a command line nobody can list."""
    password = "".join(f"\\x{byte:02x}" for byte in redis_password())
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        print(f'requirepass "{password}"', file=pipe)
    os.dup2(reading, 0)
    os.execvp(command[0], [command[0], "-", *command[1:]])


def lock(name: str, held: ExitStack, wait: bool = False) -> None:
    path = folder("LOCKS_DIR") / name
    try:
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StartupError(f"cannot open {path}: {error.strerror}") from None
    held.callback(os.close, file)
    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def claim(kind: str, choices: Iterable[Sequence[int]]) -> Sequence[int] | None:
    """The first of which no other worker has any. It is ours until this process ends."""
    with ExitStack() as turn:
        # Else two could each hold a part of what the other wants, and both give up.
        lock("claims", turn, wait=True)
        for numbers in choices:
            with suppress(BlockingIOError), ExitStack() as held:
                for number in numbers:
                    lock(f"{kind}-{number}", held)
                held.pop_all()
                return numbers
    return None


def claim_gpu(role: Role, settings: Settings) -> int:
    """The first of adjacent ones, a GPU for each rank.

    Prefill leaves the first decode worker's alone, since nothing is served without that.
    """
    gpus = gpu_ids(settings)
    ranks, kept = (Mesh.of(settings, each).size for each in (role, "decode"))
    runs = [gpus[first : first + ranks] for first in range(len(gpus) - ranks + 1)]
    if not runs:
        raise StartupError(
            f"this {role} worker has {ranks} ranks, and there are {len(gpus)} GPUs; "
            "lower --tp-size or --pp-size"
        )
    if (ours := claim("gpu", runs if role == "decode" else runs[kept:][::-1])) is None:
        lack = "no GPU is" if ranks == 1 else f"no {ranks} adjacent GPUs are"
        raise StartupError(
            f"{lack} left for this {role} worker: there are {len(gpus)}, each takes one rank, and "
            f"decode keeps the first {kept}; lower --scale, to prefill=0 if only one worker fits"
        )
    log.info("this worker has GPU %s", ", ".join(map(str, ours)))
    return ours[0]


def claim_memory(settings: Settings) -> None:
    if claim("memory", ([share] for share in range(settings.local_workers))) is None:
        log.warning(
            "there are more workers than the %d that divide the memory; raise BATON_LOCAL_WORKERS",
            settings.local_workers,
        )


def fit_the_stack(settings: Settings) -> Settings:
    """A launch line may say things that the compose file decides."""
    for name, remedy in COUNTS.items():
        if getattr(settings, name) != FLAGS[name].default:
            raise StartupError(f"{option(name)} starts no container: use {remedy}")
    if settings.dp_size > 1 and not settings.enable_dp_attention:
        raise StartupError("--dp-size starts no container: use DECODE_WORKERS")
    if settings.nnodes > 1:
        raise StartupError("--nnodes: the compose stack is one machine; see docs/scaling.md")
    changes: dict[str, Any] = {}
    # The published ports and the health checks count on what the variables say.
    for name, remedy in ADDRESSES.items():
        text = os.environ.get(variable_name(FLAGS[name]))
        changes[name] = convert(FLAGS[name], text) if text else FLAGS[name].default
        if getattr(settings, name) != changes[name]:
            log.warning("%s has no effect in the compose stack: set %s", option(name), remedy)
    if settings.disable_radix_cache or not settings.enable_hierarchical_cache:
        tiers = [name for name in FLAGS if name.startswith(("hicache", "enable_hierarchical"))]
        changes |= {name: FLAGS[name].default for name in tiers}
    return replace(settings, **changes)


def settle(role: str, settings: Settings) -> Settings:
    """The settings of this one replica."""
    settings = with_secrets(role, fit_the_stack(settings))
    if role in ("prefill", "decode"):
        if wants_gpu(settings):
            return replace(settings, base_gpu_id=claim_gpu(cast(Role, role), settings))
        claim_memory(settings)
    return settings


def main(words: list[str]) -> None:
    program = words[0] if words else ""
    if program == "redis-server":
        configure_logs("redis", Settings())
        run_redis(words)
    if program in get_args(Role):
        hold_logs()
        settings = cli.settings_from(cli.make_parser().parse_args(words))
        configure_logs(role := cli.role_of(program, settings), settings)
        cli.run_service(role, settle(role, settings))
    cli.main(words)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except StartupError as error:
        sys.exit(f"baton: {error}")
