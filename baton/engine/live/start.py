"""Which weights a worker starts on: the state folder's, a peer's, or else those of its flags."""

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from baton.cluster.parent import report
from baton.cluster.state import State, StateFolder
from baton.cluster.trust import Trust
from baton.config.errors import StartupError
from baton.config.settings import Settings
from baton.engine.assembly import Assembly, assemble
from baton.engine.live.copies import copy_from_peer
from baton.engine.part import Start
from baton.engine.team import Team

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Copied:
    checkpoint: Path | None = None
    # "nixl", "grpc" or "cache"; "failed" if no peer gave one; empty if none was asked.
    way: str = ""


NO_COPY = Copied()


async def copy_if_asked(settings: Settings) -> Copied:
    if settings.load_format != "remote_instance":
        return Copied()
    if not settings.remote_instance_weight_loader_seed_instance_ip:
        flag = "--remote-instance-weight-loader-seed-instance-ip"
        raise StartupError(f"--load-format remote_instance needs {flag}")
    folder = StateFolder(settings.state_dir) if settings.state_dir else None
    if folder and folder.read().weights:
        return Copied()
    # The seed may be updated at any time, so all who share a folder keep to their first copy.
    first = folder.path / "copied" if folder else None
    if first and first.exists():
        return Copied(first.resolve(), "cache")
    if not (copy := await copy_from_peer(settings, Trust(settings))):
        return Copied(None, "failed")
    if first:
        with contextlib.suppress(FileExistsError):
            first.symlink_to(copy[0].absolute())
    return Copied(first.resolve() if first and first.exists() else copy[0], copy[1])


def assemble_current(
    settings: Settings, folder: StateFolder, copied: Copied, team: Team
) -> tuple[Assembly, State]:
    if copied.way == "failed":
        settings = replace(settings, load_format="auto")
    while True:
        start, state = Start(copied.checkpoint, adapters=folder.adapters), folder.read()
        if weights := state.weights:
            if weights.model != settings.model_path:
                raise StartupError(
                    f"--state-dir {folder.path} has updated weights of {weights.model}; "
                    "serve that model, or name another folder"
                )
            log.info("the weights are those of the last update, from %s", folder.path)
            checkpoint = folder.checkpoint(weights.digest)
            start = Start(checkpoint, weights.origin, weights.digest, folder.adapters)
        try:
            return assemble(settings, lambda stage: report("progress", stage), start, team), state
        except (StartupError, OSError):
            # A group of ranks can only start again as a whole.
            if folder.read().digest == state.digest or team.mesh.size > 1:
                raise
            log.info("the weights were updated while they were read, so it begins again")
