"""Flags, variables and the memory budget."""

from dataclasses import replace

import pytest

from baton.cache.layout import PoolLayout
from baton.cli.main import make_parser
from baton.config.errors import StartupError
from baton.config.flags import read_settings, to_environment
from baton.config.host import cgroup_headrooms
from baton.config.settings import Settings
from baton.engine.memory import pool_pages


def read(*words, **environment):
    return read_settings(vars(make_parser().parse_args(["serve", *words])), environment)


def test_the_command_line_wins_over_variables_and_prefixes_work():
    variables = {"BATON_PAGE_SIZE": "8", "BATON_PORT": "9", "BATON_DISABLE_RADIX_CACHE": "True"}
    expected = Settings(page_size=32, port=9, disable_radix_cache=True, log_level="debug")
    assert read("--page", "32", "--log-level", "DEBUG", **variables) == expected


def test_a_bad_variable_is_named():
    with pytest.raises(StartupError, match="BATON_PORT must be a whole number"):
        read(BATON_PORT="tcp://host")


def test_settings_reach_a_child_unchanged():
    words = ["--log-requests-target", "a b", "c'", "--json-model-override-args", '{"a": [1]}']
    settings = read(*words, "--served-model-name", "$x y", "--chunked-prefill-size", "-1")
    assert read(**to_environment(settings)) == settings


def test_workers_split_half_of_what_is_left():
    layout = PoolLayout(((0,),), kv_heads=1, head_dim=15625, page_size=16, value_bytes=2)
    settings = Settings(memory_gb=10.8, local_workers=2)
    assert layout.page_bytes == 1e6
    assert pool_pages(settings, layout, 2e9, shared=True) == 2000
    assert pool_pages(settings, layout, 2e9, shared=False) == 1500
    assert pool_pages(replace(settings, max_total_tokens=170), layout, 2e9, shared=True) == 10


@pytest.mark.parametrize(
    ("listing", "mount", "limit", "usage"),
    [
        ("0::/pod/own", "", "memory.max", "memory.current"),
        ("4:memory:/pod/own", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_a_parent_cgroups_limit_counts_and_its_file_cache_does_not(
    tmp_path, listing, mount, limit, usage
):
    files = {"proc/self/cgroup": listing}
    pod = {
        limit: "1000\n",
        usage: "700\n",
        "memory.stat": "inactive_file 300\n",
        f"own/{limit}": "max\n",
    }
    files |= {f"sys/fs/cgroup/{mount}/pod/{name}": text for name, text in pod.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_headrooms(tmp_path) == [600]
