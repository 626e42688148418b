"""`baton deploy` and `baton serve --spec`."""

import argparse
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from baton.config.logs import configure_logs
from baton.config.settings import Role, Settings
from baton.deploy.scaling import Bounds

log = logging.getLogger(__name__)


def add_command(commands: Any) -> None:
    meaning = "Print the Kubernetes manifests for an endpoint spec."
    command = commands.add_parser("deploy", help=meaning, description=meaning)
    command.add_argument("spec", metavar="SPEC", help="A YAML or JSON file.")
    command.add_argument(
        "-n",
        "--namespace",
        type=spelled(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a namespace's name"),
        help="By default the one that kubectl is given.",
    )
    command.add_argument(
        "--image",
        default="baton",
        metavar="REPOSITORY",
        type=spelled(r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9_./-]*", "a repository, with no tag"),
        help="The spec's inference_framework_image_tag is the tag. (default %(default)s)",
    )
    command.add_argument(
        "--rdma-resource",
        metavar="NAME",
        type=spelled(r"[a-z0-9.-]+/[\w.-]+", "a resource's name, such as rdma/hca"),
        help="Gives each worker's pod one of this device plugin's adapters.",
    )


def spelled(pattern: str, wanted: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")
        return text

    return check


def run(arguments: argparse.Namespace) -> int:
    from baton.deploy.endpoint import Endpoint, Site
    from baton.deploy.manifests import objects, to_yaml
    from baton.deploy.pods import worker_resources
    from baton.deploy.spec import read_spec

    site = Site(arguments.namespace, arguments.image, arguments.rdma_resource)
    endpoint = Endpoint(read_spec(arguments.spec), site)
    sys.stdout.write(to_yaml(objects(endpoint)))
    log.info("%s, from %s", describe(endpoint.bounds), endpoint.image)
    for role, mesh in endpoint.meshes.items():
        each = ", ".join(f"{k} {v}" for k, v in worker_resources(endpoint, role)["limits"].items())
        pods = f"{mesh.nodes} pods, each" if mesh.nodes > 1 else "a pod"
        log.info("a %s worker is %s with %s", role, pods, each)
    if any(map(endpoint.spans_nodes, endpoint.meshes)):
        log.info("the cluster needs the LeaderWorkerSet controller")
    needed = sorted({f"{where.key} in {where.secret}" for where in endpoint.references.values()})
    log.info("pods start once these are in their Secrets: %s", ", ".join(needed))
    return 0


def serve(path: str, settings_over: Callable[[Mapping[str, Any]], Settings]) -> int:
    """`settings_over` lays the command line and the environment over the spec's flags."""
    from baton.cli import launcher
    from baton.cli.topology import settle
    from baton.deploy.local import plan
    from baton.deploy.spec import read_spec

    with tempfile.TemporaryDirectory(prefix="baton-spec-") as folder:
        settings, scaling = plan(read_spec(path), settings_over, settle, Path(folder))
        configure_logs("serve", settings)
        log.info("%s", describe(scaling.bounds))
        return launcher.serve(settings, scaling)


def describe(bounds: Mapping[Role, Bounds]) -> str:
    spans = (
        f"{span.most} {role}" if span.is_fixed else f"{span.fewest} to {span.most} {role}"
        for role, span in bounds.items()
    )
    return " and ".join(spans) + " workers"
