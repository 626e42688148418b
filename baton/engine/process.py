"""What a process of `baton prefill` or `baton decode` becomes: a worker, or one of its ranks."""

from baton.config.settings import Role, Settings
from baton.engine.assembly import team_for
from baton.engine.live.start import copy_if_asked
from baton.engine.worker import Worker


async def start_worker(role: Role, settings: Settings) -> Worker | None:
    """A rank that only follows returns None, and not before its group has ended."""
    team, settings = team_for(role, settings)
    if team.mesh.size == 1:
        return Worker(role, settings, await copy_if_asked(settings))
    # A lone worker need not import torch.distributed.
    from baton.engine.ranks.follower import follow
    from baton.engine.ranks.group import Group
    from baton.engine.ranks.leader import Leader

    assert isinstance(team, Group)
    if not team.mesh.leads:
        await follow(team)
        return None
    with team.starting():
        return Leader(role, team, await copy_if_asked(settings))
