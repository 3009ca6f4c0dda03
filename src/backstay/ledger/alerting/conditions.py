"""What each alert says: who is told, what to do, and when it clears."""

from backstay.config.alerts import HEARTBEAT, Alerts
from backstay.config.burn_rules import Urgency, burn_rules
from backstay.config.slo import Objective
from backstay.records.alert import Condition

BURN = "BackstayBudgetBurn"
GATEWAY_DOWN = "BackstayGatewayDown"
LEDGER_UNUSABLE = "BackstayLedgerUnusable"
RECORDS_LOST = "BackstayRecordsLost"
TEST = "BackstayTest"
TEST_S = 120  # outlasts Alertmanager's usual wait before it notifies
LOSS_S = 300

_ACTIONS = {
    "completion": "Run `backstay status` for replicas that are out and for refusals by reason. "
    "Roll back a new version, drain a failing replica, or add capacity.",
    "first_token": "Run `backstay status` for queues and each model's bottleneck. "
    "Add replicas, or give long prompts a lane of their own.",
    "token_gap": "Run `backstay status` for a slow replica and each model's bottleneck. "
    "Drain that replica, or lower max_concurrency and add replicas.",
    "throughput": "Run `backstay status` for replicas that are out. "
    "Restore or add capacity until it covers the promised tokens a second.",
}


def burning(config: Alerts, objective: Objective, severity: Urgency, figures: str) -> Condition:
    rules = ", or above ".join(str(r) for r in burn_rules(objective) if r.severity == severity)
    return Condition(
        name=BURN,
        severity=severity,
        objective=objective.name,
        recipient=objective.recipient or config.recipient,
        summary=f"Objective {objective.name} is spending its error budget too fast{figures}.",
        action=_ACTIONS[objective.kind],
        clears=f"When the burn is no longer above {rules}, "
        f"with at least {config.min_events} events in the longer window.",
    )


def gateway_down(config: Alerts) -> Condition:
    return Condition(
        name=GATEWAY_DOWN,
        severity="page",
        recipient=config.recipient,
        summary="The gateway process does not answer, so callers are probably not being served.",
        action="Read serve's log for why it exits or hangs, check the host's memory, "
        "and restart serve.",
        clears="When the gateway process answers.",
    )


def ledger_unusable(config: Alerts, fault: str) -> Condition:
    return Condition(
        name=LEDGER_UNUSABLE,
        severity="page",
        recipient=config.recipient,
        summary=f"Objectives are not being watched: {fault}.",
        action="Make room on the state folder's disk and make it writable, or restore the ledger. "
        "Serving goes on meanwhile.",
        clears="When the ledger can be read and written.",
    )


def records_lost(config: Alerts) -> Condition:
    return Condition(
        name=RECORDS_LOST,
        severity="page",
        recipient=config.recipient,
        summary="The gateway cannot write its journal, so objectives do not see its requests.",
        action="Make room on the state folder's disk and make it writable. "
        "Serving goes on meanwhile.",
        clears=f"When no record has been lost for {LOSS_S // 60} minutes.",
    )


def heartbeat() -> Condition:
    return Condition(
        name="BackstayHeartbeat",
        severity="none",
        recipient=HEARTBEAT,
        summary="Backstay is evaluating and delivering alerts.",
        action="Nothing. Send this to a dead man's switch, which pages when it stops arriving.",
        clears="Never, while Backstay runs.",
    )


def trial(recipient: str) -> Condition:
    return Condition(
        name=TEST,
        severity="none",
        recipient=recipient,
        summary="This is a test of alert delivery.",
        action="Nothing.",
        clears=f"By itself, after {TEST_S // 60} minutes.",
    )


def probe_failed(config: Alerts, target: str, fault: str) -> Condition:
    return Condition(
        name="BackstayProbeFailed",
        severity="page",
        recipient=config.recipient,
        summary=f"{target} gives the outside probe no completion: {fault}.",
        action="Check that its host can be reached and that serve runs, "
        "then run `backstay status` there.",
        clears="When a probe gets a completion.",
    )


def unreachable(config: Alerts) -> Condition:
    return Condition(
        name="BackstayDown",
        severity="page",
        recipient=config.recipient,
        summary="Prometheus cannot scrape Backstay.",
        action="Check that its host can be reached, that serve runs, and that the scrape has the "
        "admin port's address and token.",
        clears="When a scrape succeeds.",
    )
