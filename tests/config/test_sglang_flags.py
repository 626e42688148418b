"""Every flag of SGLang 1.0.1, as listed in sglang_flags.tsv, and the ways to spell it."""

import csv
import re
from pathlib import Path

import pytest

from baton.cli.main import make_parser, role_of, settings_from
from baton.config.errors import StartupError
from baton.config.flags import ALIASES, FLAGS, NAMES, full_name, option
from baton.config.foreign import FOREIGN, ONLY_OURS
from baton.config.settings import Settings

with (Path(__file__).parent / "sglang_flags.tsv").open() as table:
    ROWS = {row["flag"][2:].replace("-", "_"): row for row in csv.DictReader(table, delimiter="\t")}


def read(line):
    return settings_from(make_parser().parse_args(["serve", *line.split()]))


def words_for(name):
    """The flag with a value that asks for something."""
    kind = ROWS[name]["type"]
    return option(name) + ("" if kind == "bool" else " 77 78" if "list" in kind else " 77")


def usage_error(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        read(line)
    return capsys.readouterr().err


def test_each_has_exactly_one_outcome_and_each_core_one_is_honoured():
    assert ROWS.keys() - set(NAMES) == {"config"} and len(NAMES) == len(set(NAMES))
    assert FLAGS.keys() - ROWS.keys() == ONLY_OURS
    foreign = {name: flag.outcome for name, flag in FOREIGN.items() if name in ROWS}
    core = {name for name in foreign if ROWS[name]["class"] == "core"}
    assert {foreign[name] for name in core} == {"always"}


def test_a_notice_is_only_for_internals_and_libraries():
    noticed = {name for name, flag in FOREIGN.items() if flag.outcome == "notice"}
    features = {name for name in noticed if ROWS[name]["class"] not in ("tuning", "hardware")}
    loader = "remote_instance_weight_loader"
    libraries = {"disaggregation_transfer_backend", f"{loader}_backend"}
    libraries.add(f"{loader}_start_seed_via_transfer_engine")
    addresses = {"disaggregation_bootstrap_port", f"{loader}_send_weights_group_ports"}
    # A tree of drafts would give the same answers as a chain.
    assert features == libraries | addresses | {"speculative_eagle_topk"}


def test_those_that_are_no_setting_pass_or_warn_or_stop_the_start(caplog):
    for name in sorted(FOREIGN.keys() & ROWS.keys()):
        flag, line = FOREIGN[name], f"{words_for(name)} --port 5 model"
        caplog.clear()
        if flag.outcome == "refused":
            with pytest.raises(StartupError, match=re.escape(f"{option(name)}: {flag.reason}")):
                read(line)
            assert re.search("[;:] |^use ", flag.reason), "it names what to do instead"
        else:
            assert read(line) == read("model --port 5")
            notice = [f"{option(name)} has no effect: {flag.reason}"] * (flag.outcome == "notice")
            assert caplog.messages == notice


def test_sglangs_own_defaults_are_never_refused():
    described = {"required", "model path", "from model", "empty", "random", "log level"}
    described |= {"from tokenizer", "none", "unknown", "auto"}
    for name, row in ROWS.items():
        is_a_word = row["default"] == "auto" and row["type"] == "str"
        if row["type"] != "bool" and (is_a_word or row["default"] not in described):
            read(f"{option(name)}={row['default']}")


def test_every_prefix_that_is_clear_to_sglang_means_the_same_here():
    checked = 0
    for name in ROWS:
        for prefix in (name[:length] for length in range(1, len(name))):
            if [other for other in ROWS if other.startswith(prefix)] == [name]:
                expected = ALIASES.get(name, name)
                assert full_name(prefix, [*NAMES, "config", "help", "spec"]) == expected
                checked += 1
    assert checked > 2000


def test_a_real_launch_line_works(caplog):
    line = """--model m --tp 1 --dp=1 --mem-fraction 0.8 --trust-remote --chunked-prefill-size -1
        --attention-backend fa3 --cuda-graph-bs 1 2 4 --kv-cache-dtype AUTO --enable-metrics
        --max_running_requests 9 --Handoff=never --served-model-name=--odd"""
    settings = read(line)
    assert (settings.model_path, settings.mem_fraction_static) == ("m", 0.8)
    assert (settings.trust_remote_code, settings.chunked_prefill_size) == (True, -1)
    assert (settings.max_running_requests, settings.handoff) == (9, "never")
    assert (settings.served_model_name, len(caplog.messages)) == ("--odd", 2)


def test_a_typo_gets_a_suggestion_and_its_value_is_not_shown(capsys):
    error = usage_error(capsys, "--api-kye=hunter2")
    assert "--api-kye: there is no such flag (did you mean --api-key?)" in error
    assert "hunter2" not in error
    assert "it could be --pp-async-batch-depth, " in usage_error(capsys, "--pp 1")


def test_a_choice_that_only_sglang_has_is_refused_with_what_to_do():
    with pytest.raises(StartupError, match=r"not 'bitsandbytes'; docs/quantization\.md lists"):
        read("--quantization bitsandbytes")
    with pytest.raises(StartupError, match="pairs prefill and decode workers itself"):
        read("--load-balance-method follow_bootstrap_room")


@pytest.mark.parametrize(
    ("line", "most"),
    [
        ("EAGLE --speculative-num-steps 3 --speculative-num-draft-tokens 4", 3),
        ("NEXTN --speculative-num-steps 5 --speculative-num-draft-tokens 64", 5),
        ("NGRAM --speculative-num-draft-tokens 12", 11),
        ("self", 6),
    ],
)
def test_sglangs_sizes_of_a_tree_bound_a_chain(line, most):
    assert read(f"--speculative-algorithm {line}").most_drafts == most


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--speculative-num-steps 3", "num-steps has no use with --speculative-algorithm NONE"),
        ("--speculative-algorithm NGRAM --speculative-draft-model m", "model-path has no use"),
        ("--speculative-algorithm EAGLE3", "EAGLE3 needs --speculative-draft-model-path"),
        ("--speculative-algorithm DFLASH", "not 'DFLASH'; docs/speculation.md"),
    ],
)
def test_a_flag_of_speculation_that_would_do_nothing_is_refused(line, message):
    with pytest.raises(StartupError, match=message):
        read(line).check_speculation()


def test_a_worker_says_where_the_rest_of_its_launch_line_belongs(caplog):
    line = "--disaggregation-mode decode --redis-url u --api-key hush --chat-template t --port 5"
    assert role_of("serve", read(line)) == "decode"
    assert caplog.messages == [
        "--api-key has no effect on a worker: give it to `baton router`",
        "--chat-template has no effect on a worker: give it to `baton tokenizer`",
    ]


def test_a_variable_is_refused_as_its_flag_is(monkeypatch):
    monkeypatch.setenv("BATON_MODELOPT_QUANT", "fp8")
    with pytest.raises(StartupError, match="BATON_MODELOPT_QUANT: Baton calibrates nothing"):
        read("")


def test_the_help_is_short_and_shows_only_what_is_honoured(capsys):
    def shown(word):
        with pytest.raises(SystemExit, match="0"):
            read(word)
        text = capsys.readouterr().out
        return text, {name.replace("-", "_") for name in re.findall(r"(?m)^  --([\w-]+)", text)}

    (short, some), (_, every) = shown("--help"), shown("--help-all")
    assert len(short.splitlines()) < 80 and {"model_path", "port", "config"} < some < every
    assert every == FLAGS.keys() | {"config", "spec"}


def test_a_disaggregation_mode_is_that_role_and_needs_redis():
    joined = Settings(disaggregation_mode="decode", redis_url="redis://127.0.0.1")
    assert role_of("serve", joined) == role_of("decode", joined) == "decode"
    assert role_of("serve", read("--disaggregation-mode null")) == "serve"
    with pytest.raises(StartupError, match="does not go with `baton router`"):
        role_of("router", joined)
    with pytest.raises(StartupError, match="needs --redis-url, at which `baton router`"):
        role_of("serve", read("--disaggregation-mode prefill"))
