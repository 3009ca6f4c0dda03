"""The dashboard's queries. Grafana itself is not run."""

import asyncio
import json
import re
from collections import defaultdict
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import CHAT, chat_body
from tests.support.prometheus import promtool
from tests.support.serve import serve, wait_until

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/backstay.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


def names(pattern, text):
    return {name for found in re.findall(pattern, text) for name in re.findall(r"\w+", found)}


async def test_every_query_names_metrics_and_labels_that_a_running_backstay_has(lab):
    sims = [await lab.sim() for _ in "ab"]
    for sim in sims:
        sim.set_fault("cut", after_tokens=3, count=1)
    labels = defaultdict(set)

    def scrape():
        replicas = [{"url": sim.url, "zone": "z"} for sim in sims]
        with serve({"replicas": replicas, "canary": {"enabled": False}}) as served:
            for body in (chat_body(stream=True), chat_body(stream=True), chat_body(model="no")):
                httpx.post(served.url + CHAT, json=body, timeout=60, trust_env=False)
            wait_until(lambda: served.status()["totals"]["requests"] == 3)
            wait_until(lambda: "backstay_slo_events_total{" in served.metrics())
            return served.metrics()

    for family in text_string_to_metric_families(await asyncio.to_thread(scrape)):
        for sample in family.samples:
            labels[sample.name] |= {"instance", *sample.labels}
    for target in TARGETS:
        query = target["expr"]
        shown = names(r"by \((.*?)\)", query) | names(r"{{(.*?)}}", target["legendFormat"])
        selectors = re.findall(r"(\w+){(.*?)}", query)
        assert len(selectors) == len(re.findall(r"\w+(?:{|\[)", query)) > 0
        for metric, matchers in selectors:
            assert shown | names(r'(\w+)=~?"', matchers) <= labels[metric], query
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert label in labels[metric]


@pytest.mark.real
def test_promtool_accepts_every_query(tmp_path):
    values = {"__rate_interval": "1m"}
    values |= {own["name"]: own.get("allValue") for own in DASHBOARD["templating"]["list"]}
    rules = [
        {"record": f"query{n}", "expr": re.sub(r"\$(\w+)", lambda m: values[m[1]], target["expr"])}
        for n, target in enumerate(TARGETS)
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")
