"""An endpoint's Kubernetes objects, and their YAML."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from baton.config.settings import Role
from baton.deploy import groups
from baton.deploy.endpoint import COMPONENT, GENERATION, Endpoint, Json
from baton.deploy.pods import (
    REDIS_PORT,
    START_SECONDS,
    TEMPLATE,
    grace_seconds,
    ports,
    redis_pod,
    service_pod,
)
from baton.deploy.scaling import KV_USAGE, QUEUE_SECONDS

VERSIONS = {
    "Deployment": "apps/v1",
    "HorizontalPodAutoscaler": "autoscaling/v2",
    groups.KIND: groups.VERSION,
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
    "PriorityClass": "scheduling.k8s.io/v1",
}
HIGH_PRIORITY = 100_000
# For a new tokenizer to start and a new router to become ready, once a new decode worker is.
HAND_OVER_SECONDS = 60
USUAL_PER_WORKER = 256
LONGEST_AFFINITY = 86_400
# The router sends prompts past a busy prefill worker, so on a fast one the wait stays short.
PASSED_BY = 0.05


def objects(endpoint: Endpoint) -> Iterator[Json]:
    """In an order in which they can be applied."""
    if endpoint.spec.high_priority:
        yield make(endpoint, "PriorityClass", "high-priority", value=HIGH_PRIORITY)
    yield make(endpoint, "ServiceAccount", automountServiceAccountToken=False)
    if endpoint.template:
        yield make(endpoint, "ConfigMap", "chat-template", data={TEMPLATE: endpoint.template})
    yield from network_policies(endpoint)
    yield from services(endpoint)
    if endpoint.has_own_redis:
        # With two at once, services would meet at different ones.
        alone = {"replicas": 1, "strategy": {"type": "Recreate"}}
        yield deployment(endpoint, "redis", redis_pod(endpoint), alone)
    for role in endpoint.roles:
        yield (replicated := workload(endpoint, role))
        budget = {"maxUnavailable": 1, "selector": {"matchLabels": endpoint.selector(role)}}
        budget["unhealthyPodEvictionPolicy"] = "AlwaysAllow"
        yield make(endpoint, "PodDisruptionBudget", role, spec=budget)
        if role in endpoint.bounds and not endpoint.bounds[role].is_fixed:
            yield autoscaler(endpoint, role, replicated)


def make(endpoint: Endpoint, kind: str, part: str | None = None, **body: Any) -> Json:
    metadata = {"name": f"{endpoint.name}-{part}" if part else endpoint.name}
    if endpoint.site.namespace and kind != "PriorityClass":
        metadata["namespace"] = endpoint.site.namespace
    head = {"apiVersion": VERSIONS.get(kind, "v1"), "kind": kind}
    return head | {"metadata": metadata | endpoint.tags(part)} | body


def deployment(endpoint: Endpoint, component: str, pod: Json, rules: Json) -> Json:
    selector = {"matchLabels": endpoint.selector(component)}
    spec = rules | {"selector": selector, "template": pod}
    return make(endpoint, "Deployment", component, spec=spec)


def workload(endpoint: Endpoint, role: Role) -> Json:
    """Old pods stay until new ones serve, and behind the routers until the old routers are gone."""
    grace = grace_seconds(endpoint.settings.drain_timeout)
    overlap = 0 if role == "router" else HAND_OVER_SECONDS + grace
    if endpoint.spans_nodes(role):
        spec = replicas(endpoint, role) | groups.set_spec(endpoint, role, overlap)
        made = make(endpoint, groups.KIND, role, spec=spec)
        made["metadata"]["name"] = groups.set_name(endpoint, role)
        return made
    rules = replicas(endpoint, role) | {
        "strategy": {"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}},
        "minReadySeconds": overlap,
        "progressDeadlineSeconds": START_SECONDS + overlap,
    }
    return deployment(endpoint, role, service_pod(endpoint, role), rules)


def replicas(endpoint: Endpoint, role: Role) -> Json:
    if not (bounds := endpoint.bounds.get(role)):
        return {"replicas": endpoint.copies[role]}
    # A count beside an autoscaler would undo its work at every apply.
    return {"replicas": bounds.most} if bounds.is_fixed else {}


def services(endpoint: Endpoint) -> Iterator[Json]:
    def listing(selector: dict[str, str], numbers: dict[str, int]) -> Json:
        return {"selector": selector, "ports": [{"name": k, "port": n} for k, n in numbers.items()]}

    public = ports(endpoint, "router")
    front = make(endpoint, "Service", spec=listing(endpoint.selector("router"), public))
    # A session lives in one router.
    seconds = min(math.ceil(endpoint.settings.session_timeout), LONGEST_AFFINITY)
    affinity = {"clientIP": {"timeoutSeconds": seconds}}
    sticky = {"sessionAffinity": "ClientIP", "sessionAffinityConfig": affinity}
    yield make(endpoint, "Service", "sessions", spec=front["spec"] | sticky)
    front["metadata"]["annotations"] |= {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(public["http"]),
        "prometheus.io/scheme": "https" if "ssl_certfile" in endpoint.references else "http",
    }
    yield front
    # Its name resolves once a worker of this generation is ready to take requests.
    taker: Role = "decode" if "decode" in endpoint.roles else "prefill"
    newest = endpoint.selector(taker) | {GENERATION: endpoint.generation}
    if endpoint.spans_nodes(taker):
        newest |= groups.LEADERS
    headless = {"clusterIP": "None"} | listing(newest, ports(endpoint, taker))
    yield make(endpoint, "Service", "decode", spec=headless)
    if endpoint.has_own_redis:
        redis = listing(endpoint.selector("redis"), {"redis": REDIS_PORT})
        yield make(endpoint, "Service", "redis", spec=redis)


def network_policies(endpoint: Endpoint) -> Iterator[Json]:
    def pods(*components: str) -> Json:
        among = {"key": COMPONENT, "operator": "In", "values": list(components)}
        return {"matchLabels": endpoint.selector(), "matchExpressions": [among]}

    def rule(numbers: Iterable[int], *callers: str) -> Json:
        """With no numbers it allows all ports, and with no callers everyone."""
        allowed = {"ports": [{"port": number} for number in numbers]} if numbers else {}
        return allowed | ({"from": [{"podSelector": pods(*callers)}]} if callers else {})

    def policy(component: str, *rules: Json) -> Json:
        spec = {"podSelector": pods(component), "policyTypes": ["Ingress"], "ingress": list(rules)}
        return make(endpoint, "NetworkPolicy", component, spec=spec)

    for role in endpoint.roles:
        numbers = ports(endpoint, role).values()
        if role == "router":
            yield policy(role, rule(numbers))
        elif role == "tokenizer":
            yield policy(role, rule(numbers, "router"))
        elif endpoint.meshes[role].dp > 1:  # A group's further workers listen on any free port.
            yield policy(role, rule((), "router", *endpoint.bounds))
        else:  # NIXL listens on ports of its own choosing, and gives all who reach them the memory.
            yield policy(role, rule(numbers, "router"), rule((), *endpoint.bounds))
    if endpoint.has_own_redis:
        yield policy("redis", rule([REDIS_PORT], *endpoint.roles))


def autoscaler(endpoint: Endpoint, role: Role, scaled: Json) -> Json:
    """deploy/kubernetes/prometheus-adapter.yaml makes these metrics."""

    def metric(name: str, kind: str, amount: float) -> Json:
        series = {"name": name, "selector": {"matchLabels": {"service": endpoint.name}}}
        target = {"type": kind, kind[0].lower() + kind[1:]: f"{round(amount * 1000)}m"}
        return {"type": "External", "external": {"metric": series, "target": target}}

    if role == "prefill":
        metrics = [
            metric("baton_prefill_queue_seconds", "Value", QUEUE_SECONDS),
            metric("baton_prefill_passed_by", "Value", PASSED_BY),
        ]
    else:
        seats = endpoint.settings.max_running_requests or USUAL_PER_WORKER
        # The sums are over workers, and with data-parallel attention a replica holds several.
        workers, requests = endpoint.meshes[role].dp, endpoint.spec.per_worker or seats
        metrics = [
            metric("baton_decode_kv_usage", "AverageValue", workers * KV_USAGE),
            metric("baton_decode_requests", "AverageValue", workers * requests),
        ]
    target = {key: scaled[key] for key in ("apiVersion", "kind")}
    spec = {
        "scaleTargetRef": target | {"name": scaled["metadata"]["name"]},
        "minReplicas": endpoint.bounds[role].fewest,
        "maxReplicas": endpoint.bounds[role].most,
        "metrics": metrics,
        # A worker takes minutes to start, and its cache goes with it.
        "behavior": {
            "scaleUp": {"policies": [{"type": "Percent", "value": 100, "periodSeconds": 60}]},
            "scaleDown": {"policies": [{"type": "Pods", "value": 1, "periodSeconds": 120}]},
        },
    }
    return make(endpoint, "HorizontalPodAutoscaler", role, spec=spec)


class Writer(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Kubernetes' reader takes more for numbers and booleans than ours, such as 1e3 and y."""
        is_word = re.match(r"[A-Za-z/].", data)
        style = "|" if "\n" in data else None if is_word else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


Writer.add_representer(str, Writer.represent_str)


def to_yaml(documents: Iterable[Json]) -> str:
    return yaml.dump_all(documents, Dumper=Writer, sort_keys=False, width=1000)
