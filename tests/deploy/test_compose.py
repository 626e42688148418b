"""The compose file's commands are ones that Baton takes."""

import re

import yaml

from baton.cli.main import make_parser
from baton.cluster.trust import Trust
from baton.config.flags import read_settings, to_environment
from tests.rig.servers import ROOT


def test_each_role_has_a_service_that_joins_redis_and_only_the_router_is_published():
    text = re.sub(r"\$\{\w+:[-?](.*?)\}", r'"\1"', (ROOT / "deploy/compose.yaml").read_text())
    services = yaml.safe_load(text)["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["router"]
    for role in ("router", "tokenizer", "prefill", "decode"):
        environment = services[role]["environment"]
        arguments = make_parser().parse_args(services[role]["command"])
        settings = read_settings(vars(arguments), environment)
        assert (arguments.command, settings.redis_url) == (role, "redis://redis:6379")
        Trust(settings).check_host(settings.host)
        assert environment.keys() - to_environment(settings).keys() == {"HF_TOKEN"}
