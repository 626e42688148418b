"""Manifests, and the little of a kubelet that it takes to start their containers as processes."""

import json
import re

import yaml

from baton.deploy.endpoint import Endpoint, Site
from baton.deploy.manifests import objects, to_yaml
from baton.deploy.spec import read_spec

SMALLEST = {"name": "chat", "huggingface_repo": "some/model"}


def write_spec(folder, keys):
    """A key on each line, so that the first is line 1."""
    path = folder / "spec.yaml"
    path.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items()))
    return path


def render(folder, site=None, **keys):
    """The objects by kind and name, as they are read back from their YAML."""
    endpoint = Endpoint(read_spec(write_spec(folder, SMALLEST | keys)), site or Site())
    return by_name(to_yaml(objects(endpoint)))


def by_name(text):
    documents = list(yaml.safe_load_all(text))
    found = {(each["kind"], each["metadata"]["name"]): each for each in documents}
    assert len(found) == len(documents)
    return found


class Pod:
    def __init__(self, manifests, name, node=0):
        """Of a LeaderWorkerSet it is in the first group, and has what the controller adds."""
        labels, self.injected = {}, {}
        if ("Deployment", name) in manifests:
            template = manifests["Deployment", name]["spec"]["template"]
        else:
            group = manifests["LeaderWorkerSet", name]["spec"]["leaderWorkerTemplate"]
            assert node < group["size"]
            template = group["workerTemplate" if node else "leaderTemplate"]
            labels = {"leaderworkerset.sigs.k8s.io/worker-index": str(node)}
            leader = f"{name}-0.{name}.default"
            self.injected = {"LWS_LEADER_ADDRESS": leader, "LWS_WORKER_INDEX": str(node)}
        self.labels, self.spec = template["metadata"]["labels"] | labels, template["spec"]
        (self.container,) = self.spec["containers"]
        self._manifests = manifests

    def environment(self, secrets, address="10.0.0.7"):
        """`secrets` has values by a Secret's name and key. A missing one is a KeyError."""
        known = dict(self.injected)

        def expand(match):
            return "$" if match[0] == "$$" else known.get(match[1], match[0])

        for variable in self.container.get("env", ()):
            name, source = variable["name"], variable.get("valueFrom", {})
            assert name not in known
            if where := source.get("secretKeyRef"):
                if not where["optional"] or (where["name"], where["key"]) in secrets:
                    known[name] = secrets[where["name"], where["key"]]
            elif source:
                known[name] = {"status.podIP": address}[source["fieldRef"]["fieldPath"]]
            else:
                known[name] = re.sub(r"\$\$|\$\(([^)]*)\)", expand, variable["value"])
        return known

    def files(self, secrets):
        """What its volumes hold, by path."""
        folders = {mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]}
        files = {}
        for volume in self.spec["volumes"]:
            for source in volume.get("projected", {}).get("sources", ()):
                if secret := source.get("secret"):
                    held = {i["path"]: secrets[secret["name"], i["key"]] for i in secret["items"]}
                else:
                    held = self._manifests["ConfigMap", source["configMap"]["name"]]["data"]
                files |= {f"{folders[volume['name']]}/{name}": held[name] for name in held}
        return files

    def is_selected(self, selector):
        rules = selector.get("matchExpressions", ())
        assert all(rule["operator"] == "In" for rule in rules)
        return selector["matchLabels"].items() <= self.labels.items() and all(
            self.labels.get(rule["key"]) in rule["values"] for rule in rules
        )

    def admits(self, caller, port):
        """By the network policies. A caller of None is one from outside."""
        specs = (o["spec"] for (kind, _), o in self._manifests.items() if kind == "NetworkPolicy")
        policies = [spec for spec in specs if self.is_selected(spec["podSelector"])]

        def allows(rule):
            peers = (caller and caller.is_selected(p["podSelector"]) for p in rule.get("from", ()))
            is_open = not rule.get("ports") or {"port": port} in rule["ports"]
            return is_open and (not rule.get("from") or any(peers))

        return not policies or any(allows(r) for spec in policies for r in spec["ingress"])
