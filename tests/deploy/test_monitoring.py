"""A real Prometheus scrapes two routers of one cluster, through traffic and faults."""

import contextlib
import json
import os
import re
import signal

import pytest
import yaml

from tests.rig.models import token_ids
from tests.rig.prometheus import MONITORING, Prometheus
from tests.rig.servers import ROOT, Server, generate_body, redis_server, wait_for

GRAFANA = MONITORING / "grafana"
DASHBOARD = json.loads((GRAFANA / "dashboards/baton.json").read_text())
MANUAL = (ROOT / "docs/monitoring.md").read_text()
POOL = 4096
SHORT = {"max_new_tokens": 4, "ignore_eos": True}
LONG = SHORT | {"max_new_tokens": POOL - 100}


def read(path):
    return yaml.safe_load(path.read_text())


def test_the_dashboard_uses_the_provisioned_source_and_its_panels_do_not_overlap():
    [source] = read(GRAFANA / "provisioning/datasources/prometheus.yml")["datasources"]
    interval = read(MONITORING / "prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == interval
    for part in DASHBOARD["panels"] + DASHBOARD["templating"]["list"]:
        assert part["datasource"] == {"type": source["type"], "uid": source["uid"]}
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert len(set(cells)) == len(cells) and max(cells)[0] < 24


def test_the_manual_has_every_alert():
    [group] = read(MONITORING / "rules.yml")["groups"]
    assert set(re.findall(r"`(Baton\w+)`", MANUAL)) == {rule["alert"] for rule in group["rules"]}


def use_every_tier(server):
    """The prompts outgrow a pool, and after the flush only storage has them."""
    prompts = [token_ids(1000, seed) for seed in range(10)]
    for prompt in [*prompts, prompts[-1], prompts[0]]:
        server.generate(prompt, SHORT)
    assert server.post("/flush_cache").ok
    server.generate(prompts[1], SHORT)


def kill_a_decode_worker_in_an_answer(server):
    with server.post("/generate", generate_body([5] * 40, LONG, stream=True), stream=True) as reply:
        next(lines := reply.iter_lines())
        [busy] = [row for row in server.workers("decode") if row["booked_requests"]]
        os.kill(busy["pid"], signal.SIGKILL)
        assert b'"length"' in [line for line in lines if line][-2]


def read_spoilt_pages(server, folder):
    assert server.post("/flush_cache").ok
    for page in folder.rglob("*"):
        if page.is_file():
            page.write_bytes(page.read_bytes()[:-1])
    server.generate(token_ids(1000, 2), SHORT)


@pytest.fixture(scope="module")
def watched(tiny, tmp_path_factory):
    pages = tmp_path_factory.mktemp("pages")
    with redis_server() as redis:
        both = f"--redis-url {redis.url} --served-model-name tiny --handoff always"
        flags = f"""{both} --decode-workers 2 --max-total-tokens {POOL} --context-length {POOL}
            --enable-hierarchical-cache --hicache-storage-backend file --hicache-storage-dir {pages}
            --hicache-storage-prefetch-policy wait_complete --incremental-streaming-output"""
        hasty = f"router {both} --request-timeout 0.01 --skip-server-warmup"
        with Server.launch(tiny, flags) as server, Server(hasty.split()) as second:
            second.wait_for_log("\ncurl ")
            with Prometheus(tmp_path_factory.mktemp("prometheus"), [server, second]) as prometheus:
                prometheus.wait_for_log("Server is ready")
                wait_for(lambda: prometheus.values("count(baton:redis_up)") == [2], 60)
                wait_for(lambda: not prometheus.alerts("pending", "firing"))
                use_every_tier(server)
                # The faults come after a scrape, so that a worker's death takes no data with it.
                wait_for(lambda: prometheus.values("sum(sglang:num_requests_total)") == [13])
                assert not prometheus.alerts("firing")
                read_spoilt_pages(server, pages)
                wait_for(lambda: prometheus.alerts("firing") == {"BatonStorageFaults"})
                kill_a_decode_worker_in_an_answer(server)
                assert second.post("/generate", generate_body([5], LONG)).status_code == 504
                wait_for(lambda: prometheus.values("sum(sglang:num_requests_total)") == [16])
                prometheus.server, prometheus.redis = server, redis
                yield prometheus


@pytest.mark.slow
def test_two_routers_repeat_no_worker_and_no_request(watched):
    wait_for(lambda: watched.values('baton:services{role="decode", state="ready"}') == [2, 2], 120)
    wait_for(lambda: watched.values("sum(sglang:max_total_num_tokens)") == [3 * POOL])
    assert watched.values("sum(sglang:prompt_tokens_total)") == [14 * 1000 + 40 + 1]
    assert watched.values("sum(baton:failovers_total)") == [1]
    for source in ("device", "storage"):
        assert watched.values(f'sum(sglang:cached_tokens_total{{cache_source="{source}"}}) > 0')


@pytest.mark.slow
def test_every_query_of_the_dashboard_has_data(watched):
    [variable] = DASHBOARD["templating"]["list"]
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    [model] = watched.get(f"label/{label}/values", **{"match[]": series})
    for target in (target for panel in DASHBOARD["panels"] for target in panel["targets"]):
        query = target["expr"].replace("$__rate_interval", "10m")
        query = query.replace(f"${variable['name']}", model)
        assert not watched.unknown(query) and watched.values(query), query
        labels = watched.get("query", query=query)["result"][0]["metric"]
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == labels.keys(), query


@pytest.mark.slow
def test_every_alert_evaluates_on_series_that_exist(watched):
    [group] = read(MONITORING / "rules.yml")["groups"]
    assert [rule["health"] for rule in watched.rules()] == ["ok"] * len(group["rules"])
    for rule in group["rules"]:
        assert not watched.unknown(rule["expr"]) and rule["annotations"]["summary"], rule


@pytest.mark.slow
@pytest.mark.parametrize(
    ("query", "misspelt"),
    [
        ("sum(rate(sglang_num_requests_total[5m])) > 0", "sglang_num_requests_total"),
        ('up == 1 unless up{job="batn"}', 'up{job="batn"}'),
        ("sum by (role, resaon) (baton:failovers_failed_total)", "resaon"),
        ('baton:fill_fallbacks_total{cause!="refused"}', "cause"),
    ],
)
def test_a_misspelt_query_would_be_noticed(watched, query, misspelt):
    assert watched.unknown(query) == {misspelt}


@pytest.mark.slow
def test_the_faults_fire_their_alerts(watched):
    wait_for(lambda: {"BatonFailover", "BatonRequestsShed"} <= watched.alerts("firing"))
    assert "BatonRequestsLost" not in watched.alerts("firing")
    summaries = [alert["annotations"]["summary"] for alert in watched.get("alerts")["alerts"]]
    assert "A decode service died, and its requests went on elsewhere." in summaries


def thaw(pid):
    with contextlib.suppress(ProcessLookupError):  # The launcher replaces what stays frozen.
        os.kill(pid, signal.SIGCONT)


@pytest.mark.slow
def test_alerts_on_missing_services_become_pending(watched):
    alerts = {"BatonRedisDown", "BatonPrefillGone", "BatonRoleMissing"}
    frozen = [
        row["pid"] for role in ("prefill", "tokenizer") for row in watched.server.workers(role)
    ]
    assert alerts <= watched.alerts("inactive")
    with contextlib.ExitStack() as mend:
        watched.redis.running.stop()
        mend.callback(watched.redis.start)
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
            mend.callback(thaw, pid)
        wait_for(lambda: alerts <= watched.alerts("pending"), 60)
    wait_for(lambda: alerts <= watched.alerts("inactive"), 60)


@pytest.mark.slow
def test_the_manual_has_every_series(watched):
    names = [name for name in watched.get("label/__name__/values") if ":" in name]
    families = {re.sub(r"^\w+:|_(bucket|sum|count)$", "", name) for name in names}
    assert families and not {name for name in families if f"`{name}`" not in MANUAL}
