"""A worker that spans nodes: a group of pods in a LeaderWorkerSet."""

import copy
import math

from baton.config.settings import Role
from baton.deploy.endpoint import Endpoint, Json, shortened
from baton.deploy.pods import PROBE_SECONDS, health_command, probe, service_pod

KIND, VERSION = "LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1"
# The controller labels each pod with its number in the group.
LEADERS = {"leaderworkerset.sigs.k8s.io/worker-index": "0"}
MEETING_PORT = 30040
# A StatefulSet's name may have 52, and a group's has our ending and the group's number.
LONGEST_STEM = 32


def set_name(endpoint: Endpoint, role: Role) -> str:
    """The controller makes a Service of this name, so it cannot be that of one of ours."""
    name = endpoint.name
    stem = name if len(name) <= LONGEST_STEM else shortened(name, name, LONGEST_STEM)
    return f"{stem}-{role}-group"


def set_spec(endpoint: Endpoint, role: Role, overlap: int) -> Json:
    leader = service_pod(endpoint, role)
    # The controller puts its variables before ours, and publishes the leader's name at once.
    leader["spec"]["containers"][0]["env"] += [
        {"name": "BATON_NODE_RANK", "value": "$(LWS_WORKER_INDEX)"},
        {"name": "BATON_DIST_INIT_ADDR", "value": f"$(LWS_LEADER_ADDRESS):{MEETING_PORT}"},
    ]
    # It replaces groups in the order of their numbers, so more at once would all need room.
    one_by_one = {"maxSurge": 1, "maxUnavailable": 0}
    return {
        # The leader is not ready until it has met the others.
        "startupPolicy": "LeaderCreated",
        "rolloutStrategy": {"type": "RollingUpdate", "rollingUpdateConfiguration": one_by_one},
        "leaderWorkerTemplate": {
            "size": endpoint.meshes[role].nodes,
            # Ranks exit together and meet again. New pods would download the model again.
            "restartPolicy": "None",
            "leaderTemplate": leader,
            "workerTemplate": follower_pod(leader, role, overlap),
        },
    }


def follower_pod(leader: Json, role: Role, overlap: int) -> Json:
    """It listens on no known port, and exits with its leader. Its probe asks the leader.

    A set has no minReadySeconds, but keeps an old group until all pods of a new one are ready.
    So this one is ready only when its leader has served for `overlap` seconds.
    """
    pod = copy.deepcopy(leader)
    (container,) = pod["spec"]["containers"]
    for key in ("ports", "startupProbe", "livenessProbe"):
        del container[key]
    late = {"successThreshold": math.ceil(overlap / PROBE_SECONDS) + 1}
    container["readinessProbe"] = probe(health_command(role), 3 * PROBE_SECONDS) | late
    return pod
