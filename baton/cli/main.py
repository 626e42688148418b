"""Parses the command line and runs one command. Each imports only what it needs."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NoReturn

from baton import __version__
from baton.cli import bench, deploy, health
from baton.cli.parser import Parser, add_flag
from baton.cluster.parent import exit_with_parent, report
from baton.cluster.tracing import TRACING
from baton.config.errors import CannotGoOn, StartupError
from baton.config.flags import option_name, read_settings
from baton.config.live_flags import AdapterFlags, WeightFlags
from baton.config.logs import configure_logs, hold_logs
from baton.config.parallel_flags import ParallelFlags
from baton.config.router_flags import GatewayFlags, LimitFlags, MetricFlags
from baton.config.settings import (
    GROUPS,
    ClusterFlags,
    LauncherFlags,
    ModelFlags,
    Settings,
    TokenizerFlags,
)
from baton.config.speculation_flags import SpeculationFlags
from baton.config.worker_flags import CacheFlags, EngineFlags, GpuFlags, QueueFlags

log = logging.getLogger(__name__)

ROUTER_GROUPS = (ClusterFlags, GatewayFlags, MetricFlags, LimitFlags, QueueFlags, WeightFlags)
WORKER_GROUPS = (
    *(ModelFlags, ClusterFlags, EngineFlags, CacheFlags, QueueFlags, SpeculationFlags, GpuFlags),
    *(AdapterFlags, WeightFlags, ParallelFlags),
)
# Who reads the flags that a worker does not.
READERS = {
    **dict.fromkeys((GatewayFlags, MetricFlags, LimitFlags), "give it to `baton router`"),
    TokenizerFlags: "give it to `baton tokenizer`",
    LauncherFlags: "start each service by itself",
}
COMMANDS = {
    "serve": ("Start and supervise all four services.", GROUPS),
    "router": ("Run only the router.", ROUTER_GROUPS),
    "tokenizer": ("Run only a tokenizer.", (ModelFlags, ClusterFlags, TokenizerFlags)),
    "prefill": ("Run only a prefill worker.", WORKER_GROUPS),
    "decode": ("Run only a decode worker.", WORKER_GROUPS),
}


def make_parser() -> Parser:
    parser = Parser(prog="baton", description="A server for large language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (meaning, groups) in COMMANDS.items():
        command = commands.add_parser(
            name, help=meaning, description=meaning, usage="%(prog)s [MODEL] [flags]"
        )
        command.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model-path.")
        command.add_flags(groups)
        if name == "serve":
            command.add_argument("--spec", metavar="FILE", help="An endpoint spec to run here.")
    meaning = "Answer a file of requests in OpenAI's batch format. Run it again to resume."
    batch = commands.add_parser(
        "batch", help=meaning, description=meaning, usage="%(prog)s IN OUT (--model M | --url U)"
    )
    batch.add_argument("input", metavar="IN", help="A request on each line.")
    batch.add_argument("output", metavar="OUT", help="Gets a record for each.")
    batch.add_argument("--url", help="A running server, in place of a model to load.")
    batch.add_argument("--concurrency", type=int, metavar="N", help="Requests under way at once.")
    batch.add_flags((ModelFlags, GatewayFlags, LauncherFlags, EngineFlags))
    deploy.add_command(commands)
    health.add_command(commands)
    chat = commands.add_parser("chat", help="Talk to a running server.")
    chat.add_argument("message", nargs="?", help="Ask only this, rather than read lines.")
    chat.add_argument("--url", default="http://127.0.0.1:30000", help="(default %(default)s)")
    chat.add_argument("--api-key", default=os.environ.get("BATON_API_KEY"))
    chat.add_argument("--system", help="A system message.")
    chat.add_argument("--temperature", type=float)
    chat.add_argument("--max-tokens", type=int)
    bench.add_commands(commands.add_parser("bench", help="Measure servers, or the engine alone."))
    meaning = "Report what this machine offers, or test and time its GPU."
    check = commands.add_parser("check", help=meaning, description=meaning)
    check.add_argument("--gpu", action="store_true", help="Check the GPU kernels, then time them.")
    check.add_argument("--only", metavar="TEXT", help="With --gpu: the checks named with this.")
    add_flag(check, "base_gpu_id", "The GPU to check. (default 0)")
    add_flag(check, "redis_url", "A Redis to try.")
    return parser


def settings_from(arguments: argparse.Namespace, beneath: Mapping[str, Any] = {}) -> Settings:
    given = vars(arguments).copy()
    if (model := given.get("model")) and given.setdefault("model_path", model) != model:
        raise StartupError(f"two models are named: {model} and {given['model_path']}")
    return read_settings(given, os.environ, beneath)


def role_of(command: str, settings: Settings) -> str:
    """The command that --disaggregation-mode makes of this one."""
    role = settings.disaggregation_mode
    if role == "null" or command not in COMMANDS:
        return command
    if command not in ("serve", role):
        raise StartupError(f"--disaggregation-mode {role} does not go with `baton {command}`")
    if not settings.redis_url:
        raise StartupError(
            f"--disaggregation-mode {role} needs --redis-url, at which `baton router` finds the "
            "worker; without the flag, `baton serve` starts both roles and the router"
        )
    for group, reader in READERS.items() if command == "serve" else ():
        for flag in fields(group):
            if getattr(settings, flag.name) != flag.default and flag.name != "disaggregation_mode":
                log.warning("%s has no effect on a worker: %s", option_name(flag), reader)
    return role


def run_service(role: str, settings: Settings) -> NoReturn:
    import uvloop

    exit_with_parent()
    # Until the service listens for it, Ctrl-C must also interrupt the loading of a model.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    service = importlib.import_module(f"baton.services.{role}.main")
    status = 1
    try:
        TRACING.start(role, settings)
        uvloop.new_event_loop().run_until_complete(service.main(settings))
        status = 0
    except* StartupError as errors:
        report("error", str(errors.exceptions[0]))
    except* CannotGoOn as errors:
        log.error("%s, so this %s service exits", errors.exceptions[0], role)
    except* Exception:
        log.exception("the %s service failed", role)
    TRACING.flush()
    # An orderly exit would wait for a step or a transfer that nobody wants any more.
    os._exit(status)


def check(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.only and not arguments.gpu:
        raise StartupError("--only needs --gpu")
    from baton.check.command import check_environment, check_gpu

    return (
        check_gpu(settings, arguments.only or "") if arguments.gpu else check_environment(settings)
    )


def main(words: Sequence[str] | None = None) -> None:
    arguments = make_parser().parse_args(words)
    hold_logs()
    try:
        if arguments.command == "chat":
            from baton.cli.chat import chat

            sys.exit(chat(arguments))
        if arguments.command == "bench":
            sys.exit(bench.run(arguments, settings_from))
        if arguments.command == "serve" and arguments.spec:
            sys.exit(deploy.serve(arguments.spec, partial(settings_from, arguments)))
        if arguments.command == "batch":
            from baton.cli.batch import run_batch

            sys.exit(run_batch(arguments))
        settings = settings_from(arguments)
        command = role_of(arguments.command, settings)
        configure_logs(command, settings)
        if command == "deploy":
            sys.exit(deploy.run(arguments))
        if command == "health":
            sys.exit(health.run(arguments, settings))
        if command == "check":
            sys.exit(check(arguments, settings))
        if command != "serve":
            run_service(command, settings)
        from baton.cli.launcher import serve

        sys.exit(serve(settings))
    except StartupError as error:
        sys.exit(f"baton: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        # While the interpreter shuts down, nothing would catch a KeyboardInterrupt.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
