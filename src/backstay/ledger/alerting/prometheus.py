"""The same alerts as Prometheus rules."""

import io
import json
from typing import Any

from ruamel.yaml import YAML

from backstay.config.burn_rules import URGENCIES, BurnRule, burn_rules, span
from backstay.ledger.alerting import conditions
from backstay.ledger.alerting.counters import METRIC
from backstay.ledger.alerting.watched import Watched
from backstay.records.alert import Condition


def rules(watched: Watched, job: str | None = None) -> dict[str, Any]:
    """A rule file. With `job`, it looks only at that scrape job."""
    config, groups = watched.alerts, []
    scope = [f"job={_quoted(job)}"] if job else []
    burns = []
    for objective in watched.objectives:
        series = [*scope, f"objective={_quoted(objective.name)}"]
        for severity in URGENCIES:
            own = [rule for rule in burn_rules(objective) if rule.severity == severity]
            if own:
                expression = "\nor\n".join(_holds(r, series, config.min_events) for r in own)
                burns.append(_rule(conditions.burning(config, objective, severity, ""), expression))
    groups.append({"name": "backstay-objectives", "rules": burns})

    up, events = _series("backstay_gateway_up", scope), _series(f"{METRIC}_total", scope)
    # `absent` alone would miss the death of one Backstay among several.
    failed = f"{_series('up', scope)} == 0 and on (job, instance) max_over_time({up}[1d])"
    gone = f"({failed})\nor on ()\nabsent({up})"
    unread = conditions.ledger_unusable(config, "/metrics has no counts of their events")
    own_health = [
        _rule(conditions.unreachable(config), gone, wait="1m"),
        _rule(conditions.gateway_down(config), f"{up} == 0", wait="1m"),
        _rule(unread, f"{up} unless on (job, instance) {events}", wait="1m"),
        _rule(
            conditions.records_lost(config),
            f"delta({_series('backstay_gateway_records_lost', scope)}"
            f"[{span(conditions.LOSS_S)}]) > 0",
        ),
        _rule(conditions.heartbeat(), f"count({up}) > 0"),
    ]
    groups.append({"name": "backstay-health", "rules": own_health})
    return {"groups": groups}


def as_yaml(document: dict[str, Any]) -> str:
    def represent(representer: Any, text: str) -> Any:
        # Quotes keep `no` and `1e3` text for a reader of any YAML version.
        style = "|" if "\n" in text else None if text in _KEYS else "'"
        return representer.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    yaml, text = YAML(), io.StringIO()
    yaml.Representer = type("Representer", (yaml.Representer,), {})  # leaves other users' alone
    yaml.Representer.add_representer(str, represent)
    yaml.width = 2**20
    yaml.dump(document, text)
    return text.getvalue()


_KEYS = {"groups", "name", "rules", "alert", "expr", "for", "labels", "annotations"}
_KEYS |= {"severity", "objective", "recipient", "summary", "action", "clears"}


def _holds(rule: BurnRule, series: list[str], min_events: int) -> str:
    def events(window_s: int, *more: str) -> str:
        counter = _series(f"{METRIC}_total", [*series, *more])
        return f"sum by (job) (increase({counter}[{span(window_s)}]))"

    # Whole numbers on both sides, since 1 - 0.9 is not 0.1 in floating point.
    bad, of = rule.bad_share.as_integer_ratio()
    only_bad = 'result="bad"'
    terms = [f"{events(s, only_bad)} * {of} > {events(s)} * {bad}" for s in rule[1:3]]
    terms.append(f"{events(rule.long_s)} >= {min_events}")
    return f"( # a burn above {rule}\n  " + "\n  and ".join(terms) + "\n)"


def _rule(condition: Condition, expression: str, wait: str = "") -> dict[str, Any]:
    def texts(*names: str) -> dict[str, str]:
        return {n: _literal(getattr(condition, n)) for n in names if getattr(condition, n)}

    return {
        "alert": condition.name,
        "expr": expression,
        **({"for": wait} if wait else {}),
        "labels": texts("severity", "objective", "recipient"),
        "annotations": texts("summary", "action", "clears"),
    }


def _series(metric: str, matchers: list[str]) -> str:
    return f"{metric}{{{', '.join(matchers)}}}" if matchers else metric


def _quoted(text: str) -> str:
    """A string in PromQL or in a Go template."""
    return json.dumps(text, ensure_ascii=False)


def _literal(text: str) -> str:
    """Labels and annotations are Go templates."""
    return f"{{{{ {_quoted(text)} }}}}" if "{{" in text else text
