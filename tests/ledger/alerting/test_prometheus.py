import asyncio
import json
import os
import signal
import subprocess

import httpx
import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from backstay.cli.main import app
from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings
from tests.support.gateway import CHAT, chat_body
from tests.support.prometheus import alertmanager, find, get, prometheus, promtool
from tests.support.receiver import webhook
from tests.support.serve import BACKSTAY, serve, wait_until

ODD = """a"} or up{b='\\n {{ $value }} # é`: no"""
BURN = "BackstayBudgetBurn"


def backstay(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def rules_for(folder, *slos, flags=()):
    config = {"replicas": ["http://127.0.0.1:8000"], "slos": slos, "alerts": {"min_events": 20}}
    (folder / "config.yaml").write_text(json.dumps(config))
    done = backstay("slo", "rules", "--config", folder / "config.yaml", *flags)
    (folder / "rules.yml").write_text(done.stdout)
    return done


def test_rules_have_the_periods_own_burns_and_say_which_can_never_fire(tmp_path):
    done = rules_for(tmp_path, {"name": "no", "target": 0.9, "window": "28d", "recipient": "ml"})
    page = YAML(typ="safe").load(done.stdout)["groups"][0]["rules"][0]
    assert page["labels"] == {"severity": "page", "objective": "no", "recipient": "ml"}
    assert "13.44 over both 1h and 5m" in page["annotations"]["clears"]
    assert "can never fire" in done.stderr and done.stdout.startswith("# objective no: the 1h")


def case(series, **firing_at):
    """Which alerts fire at each time, apart from the heartbeat."""
    firing = 'ALERTS{alertstate="firing", alertname!="BackstayHeartbeat"}'
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": f"count by (alertname, severity, objective) ({firing})",
                "eval_time": time.removeprefix("at_"),
                "exp_samples": [{"labels": selector(**labels), "value": 1} for labels in alerts],
            }
            for time, alerts in firing_at.items()
        ],
    }


def selector(metric="", **labels):
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())
    return f"{metric}{{{','.join(pairs)}}}"


def scraped(good, bad, up="1x200", instance="a"):
    target = {"job": "b", "instance": instance}
    events = {"metric": "backstay_slo_events_total", "objective": ODD, **target}
    return {
        selector(**events, result="good"): good,
        selector(**events, result="bad"): bad,
        selector("backstay_gateway_up", **target): up,
    }


@pytest.mark.real
@pytest.mark.parametrize("flags", [(), ("--job", "b")])
def test_promtool_accepts_the_rules_and_they_fire_when_they_should(tmp_path, flags):
    rules_for(tmp_path, {"name": ODD, "target": 0.99}, flags=flags)
    promtool("check", "rules", tmp_path / "rules.yml")
    page = {"alertname": BURN, "severity": "page", "objective": ODD}
    ticket = page | {"severity": "ticket"}

    def own(name):
        return [{"alertname": f"Backstay{name}", "severity": "page"}]

    dead = scraped("0x5 stale", "0x5 stale", "1x5 stale") | {'up{job="b",instance="a"}': "1x5 0x9"}
    lost = {'backstay_gateway_records_lost{job="b",instance="a"}': "0x3 7x20"}
    cases = [
        case(scraped("0+995x70", "0+5x70"), at_65m=[]),
        case(scraped("0+945x70", "0+55x70"), at_65m=[ticket]),
        case(scraped("0+935x70", "0+65x70"), at_65m=[page, ticket]),
        case(scraped("0+80x120", "0+20x60 1200x60"), at_55m=[page, ticket], at_95m=[ticket]),
        case(scraped("0+1000x70", "0x60 500+500x9"), at_63m=[ticket]),  # too brief to page
        case(scraped("0x70", "0+1x70"), at_15m=[], at_25m=[page, ticket]),  # the fewest events
        case({}, at_5m=own("Down")),
        case(dead | scraped("0x20", "0x20", instance="c"), at_4m=[], at_10m=own("Down")),
        case(scraped("0x9", "0x9", up="0x9"), at_5m=own("GatewayDown")),
        case(scraped("0 stale", "0 stale"), at_5m=own("LedgerUnusable")),
        case(scraped("0x20", "0x20") | lost, at_5m=own("RecordsLost"), at_15m=[]),
    ]
    tests = {"rule_files": ["rules.yml"], "evaluation_interval": "1m", "tests": cases}
    (tmp_path / "tests.yml").write_text(json.dumps(tests))
    promtool("test", "rules", tmp_path / "tests.yml")


@pytest.mark.real
async def test_prometheus_scrapes_serve_and_alertmanager_gets_an_alert_and_its_end(tmp_path):
    find("prometheus")
    async with SimServer(SimSettings(token_gap_s=0)) as sim:
        await asyncio.to_thread(burn_and_recover, tmp_path, sim.url)


def burn_and_recover(folder, replica_url):
    with webhook() as pager, webhook() as hook, alertmanager(folder, pager.url) as manager:
        receivers = {"am": {"url": manager, "kind": "alertmanager"}, "hook": {"url": hook.url}}
        config = {
            "replicas": [{"url": replica_url}],
            "tenants": {"t": {"keys": ["t"], "rate": {"per_second": 0.001, "burst": 1}}},
            "slos": [{"name": ODD, "target": 0.5, "window": "1d"}],
            "alerts": {"receivers": receivers, "interval": "100ms", "min_events": 3},
        }
        config["tenants"]["free"] = {"keys": ["free"]}

        def paged():
            alerts = [alert for body in pager.taken for alert in body["alerts"]]
            return [a for a in alerts if a["labels"]["severity"] == "page"]

        with serve(config) as served, httpx.Client(trust_env=False) as client:
            state, rules = ("--state", served.state), folder / "rules.yml"

            def chat(key, times):
                options = {"json": chat_body(max_tokens=1), "headers": {"x-api-key": key}}
                return [client.post(served.url + CHAT, **options).status_code for _ in range(times)]

            wait_until(lambda: "BackstayHeartbeat" in str(pager.taken), "the heartbeat")
            rules.write_text(backstay("slo", "rules", *state).stdout)
            with prometheus(folder, served.admin_url.removeprefix("http://"), rules) as url:

                def query(expression):
                    found = get(f"{url}/api/v1/query", query=expression)["data"]["result"]
                    return [sample["value"][1] for sample in found]

                wait_until(lambda: query("backstay_slo_events_total") == ["0", "0"], "a scrape")
                assert chat("t", 5) == [200, 429, 429, 429, 429]
                wait_until(lambda: query('backstay_slo_events_total{result="bad"}') == ["4"])
                firing = selector("ALERTS", severity="page", objective=ODD, alertstate="firing")
                wait_until(lambda: query(firing), "Prometheus's own page")
            promtool("check", "metrics", stdin=served.metrics())

            (alert,) = wait_until(paged, "the page")
            assert (alert["status"], alert["labels"]["objective"]) == ("firing", ODD)
            assert set(alert["annotations"]) == {"summary", "action", "clears"}
            wait_until(lambda: "a page is firing" in str(served.status()["warnings"]))
            assert "backstay status" in " ".join(backstay("alerts", *state).stdout.split())

            # Once the test's deliveries are stored, so are the page's.
            assert backstay("alerts", "--test", *state).exit_code == 0
            wait_until(lambda: '"settled":null' not in (served.state / "alerts.json").read_text())
            os.kill(served.control_pid, signal.SIGKILL)
            env = os.environ | {"BACKSTAY_PROBE_KEY": "free"}
            assert subprocess.run([*BACKSTAY, "probe", served.url], env=env).returncode == 0
            chat("free", 40)
            wait_until(lambda: paged()[-1]["status"] == "resolved", "the resolution")
            pages = lambda: [b["status"] for b in hook.taken if b["severity"] == "page"]  # noqa: E731
            wait_until(lambda: "resolved" in pages())
            assert pages() == ["firing", "resolved"] and len(paged()) == 2
            recent = json.loads(backstay("alerts", "--json", *state).stdout)["recent"]
            assert [a["objective"] for a in recent if a["severity"] == "page"] == [ODD]
