"""How a group of ranks is laid out, and one rank's place in it.

A group is `pp` stages of `tp` ranks. The last stage comes first, so that rank 0, which leads, has
the logits. With data-parallel attention, each stage's ranks belong to `dp` workers.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from baton.config.errors import StartupError
from baton.config.settings import Role, Settings


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def either(sizes: list[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else last


@dataclass(frozen=True)
class Mesh:
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1
    nodes: int = 1
    rank: int = 0

    @classmethod
    def of(cls, settings: Settings, role: Role | None = None) -> Self:
        """As the first rank on this machine sees it."""
        settings = for_role(settings, role) if role else settings
        tp, ep, nodes = settings.tp_size, settings.ep_size, settings.nnodes
        dp = settings.dp_size if settings.enable_dp_attention else 1
        if ep == 1 and (settings.enable_ep_moe or settings.enable_eplb or dp > 1):
            ep = tp
        for name, size in (("--ep-size", ep), ("--dp-size with --enable-dp-attention", dp)):
            if tp % size:
                sizes = either(divisors(tp))
                raise StartupError(f"{name} must divide --tp-size {tp}: {sizes} would, not {size}")
        if (size := tp * settings.pp_size) % nodes:
            sizes = either(divisors(size))
            raise StartupError(f"--nnodes must divide a worker's {size} ranks: {sizes} would")
        if settings.node_rank >= nodes:
            raise StartupError(f"--node-rank {settings.node_rank} needs a larger --nnodes")
        return cls(tp, settings.pp_size, ep, dp, nodes, settings.node_rank * size // nodes)

    @property
    def size(self) -> int:
        return self.tp * self.pp

    @property
    def per_node(self) -> int:
        return self.size // self.nodes

    @property
    def node(self) -> int:
        return self.rank // self.per_node

    @property
    def local_rank(self) -> int:
        return self.rank % self.per_node

    @property
    def stage(self) -> int:
        return self.pp - 1 - self.rank // self.tp

    @property
    def column(self) -> int:
        """Its number within its stage."""
        return self.rank % self.tp

    @property
    def stage_ranks(self) -> range:
        return range(self.rank - self.column, self.rank - self.column + self.tp)

    @property
    def parts(self) -> int:
        """The ranks that split a layer for one worker."""
        return self.tp // self.dp

    @property
    def part(self) -> int:
        return self.column % self.parts

    @property
    def worker(self) -> int:
        return self.column // self.parts

    @property
    def leader(self) -> int:
        """The rank that schedules and samples for this one's worker."""
        return self.worker * self.parts

    @property
    def leads(self) -> bool:
        return self.rank == self.leader

    @property
    def leaders(self) -> range:
        return range(0, self.tp, self.parts)

    @property
    def crew(self) -> list[int]:
        """All ranks of its worker, the leader first."""
        return [rank for rank in range(self.size) if self.at(rank).worker == self.worker]

    @property
    def tag(self) -> str:
        """What of it changes the rounding."""
        return f"-tp{self.parts}" * (self.parts > 1) + f"-ep{self.ep}of{self.tp}" * (self.ep > 1)

    def at(self, rank: int) -> Self:
        return replace(self, rank=rank)

    def layers(self, count: int) -> range:
        """Its stage's. Earlier stages get any that are left over, as the last has the head."""
        first, end = (-(-count * stage // self.pp) for stage in (self.stage, self.stage + 1))
        return range(first, end)


ALONE = Mesh()


def for_role(settings: Settings, role: Role) -> Settings:
    """With that role's --tp-size. Sizes that do not divide it shrink until they do."""
    tp = {"prefill": settings.prefill_tp_size, "decode": settings.decode_tp_size}.get(role)
    if not tp:
        return settings
    dp = math.gcd(settings.dp_size, tp) if settings.enable_dp_attention else settings.dp_size
    own = replace(settings, tp_size=tp, ep_size=math.gcd(settings.ep_size, tp), dp_size=dp)
    return replace(own, prefill_tp_size=None, decode_tp_size=None)


def check_parallel_flags(settings: Settings, role: Role) -> Mesh:
    """All that can be checked without the model."""
    mesh = Mesh.of(settings, role)
    if mesh.nodes > 1 and not settings.dist_init_addr:
        raise StartupError("--nnodes needs --dist-init-addr, a free port on machine 0")
    if mesh.nodes > 1 and not settings.cluster_token:
        raise StartupError(
            "--nnodes: every machine needs the same BATON_CLUSTER_TOKEN; "
            "`openssl rand -hex 32` makes one"
        )
    places_experts = {
        "--enable-eplb": settings.enable_eplb,
        "--ep-num-redundant-experts": settings.ep_num_redundant_experts,
        "--init-expert-location": settings.init_expert_location != "trivial",
    }
    # One role may do without, if the other has ranks to place them on.
    here = replace(settings, nnodes=1, node_rank=0)
    if all(Mesh.of(here, each).ep == 1 for each in ("prefill", "decode")):
        for name in (name for name, is_given in places_experts.items() if is_given):
            raise StartupError(f"{name} needs --tp-size and --ep-size above 1")
    return mesh


def for_worker(settings: Settings, worker: int) -> Settings:
    """With data-parallel attention, a group's further workers listen beside its first."""
    if not worker:
        return settings
    socket = settings.socket and f"{settings.socket}.{worker}"
    return replace(settings, socket=socket, port=0, worker_rank=settings.worker_rank + worker)
