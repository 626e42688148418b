"""Where on its machine a rank computes."""

from dataclasses import replace

from baton.config.devices import gpu_ids
from baton.config.errors import StartupError
from baton.config.host import allowed_cpus, numa_nodes, usable_cores
from baton.config.mesh import Mesh, for_worker
from baton.config.settings import Settings


def own_settings(settings: Settings, mesh: Mesh) -> Settings:
    """From the group's, which have been through `choose_device`."""
    nodes = nodes_of_ranks(settings, mesh.per_node)
    node = nodes[mesh.local_rank]
    own = replace(for_worker(settings, mesh.worker), numa_node=() if node is None else (node,))
    if mesh.pp > 1 or mesh.dp > 1:  # Their ranks work outside the leader's steps.
        own = replace(own, turn_file=None)
    if settings.device != "cuda":
        cores = min(usable_cores(node) // nodes.count(node), usable_cores() // len(nodes))
        return replace(own, threads=settings.threads or max(cores, 1))
    return replace(own, base_gpu_id=gpu_ids(settings)[mesh.local_rank])


def nodes_of_ranks(settings: Settings, ranks: int) -> list[int | None]:
    """By default, CPU ranks are spread evenly over the NUMA nodes, if that can be done."""
    nodes = list(settings.numa_node)
    if len(nodes) not in (0, 1, ranks):
        raise StartupError(f"--numa-node: name one node, or one for each of the {ranks} ranks here")
    if not nodes and settings.device != "cuda":
        found = list(numa_nodes(allowed_cpus()))
        nodes = found if len(found) > 1 and ranks % len(found) == 0 else []
    return [nodes[rank * len(nodes) // ranks] if nodes else None for rank in range(ranks)]
