"""Holds each ended request against its record, and asks of each failure whether it had to be."""

_MOST_ATTEMPTS = 16
# How long after a trouble the gateway may still hold it against a replica.
_GRUDGE_S = 12
_REFUNDED = ("overloaded", "unavailable", "engine_busy")
_FAILED = ("failed", "broken", "unreachable", "stalled", "busy", "missing", "rejected")


def check_request(world, caller, record):
    try:
        _check_record(caller, record)
        if caller.reply.ending == "whole" and caller.hearing.heard.error:
            _check_failure(world, caller, record)
    except AssertionError as error:
        raise AssertionError(f"{error}\n  {caller}\n  {record}") from None


def _check_record(caller, record):
    ask, reply, hearing = caller.ask, caller.reply, caller.hearing
    assert (record.tenant, record.stream) == (ask.tenant, ask.fields["stream"]), "record: whose"
    assert record.status == reply.status_code, "record: its status"
    assert record.lane in ("", caller.lane), "record: its lane"
    assert {a.replica for a in record.attempts}.issuperset(caller.reached), "record: its attempts"
    if reply.ending != "whole":
        return
    assert (record.outcome == "good") == (not hearing.heard.error), "record: its outcome"
    assert record.duration_s <= reply.duration_s, "record: its duration"
    assert record.resumes == reply.body.count(b"\n: resumed"), "record: its resumes"
    if isinstance(hearing.code, str) and not record.reason.startswith("engine_"):
        assert record.reason == hearing.code, "record: its reason"
    if record.outcome == "good" and (usage := hearing.heard.usage) and not hearing.was_miswritten:
        assert record.output_tokens == usage["completion_tokens"], "record: its tokens"


def _check_failure(world, caller, record):
    ask, reason, limits = caller.ask, record.reason, world.config["limits"]
    configs, tenant = world.configs_since(caller.sent_s), world.config["tenants"][ask.tenant]
    failed = [attempt for attempt in record.attempts if attempt.verdict in _FAILED]
    tried = {attempt.replica for attempt in record.attempts}
    has_small_queue = any(lane["queue"] < 256 for config in configs for lane in config["lanes"])
    is_warranted = {
        "input_too_long": ask.size == "too long",
        "rate_limited": tenant.get("rate") or tenant.get("tokens_per_minute"),
        "tenant_concurrency": any(c["tenants"][ask.tenant].get("concurrency") for c in configs),
        "user_concurrency": any(c["limits"]["per_user_concurrency"] for c in configs),
        "queue_full": has_small_queue,
        "request_quarantined": sum(bool(world.deaths[name]) for name in tried) >= 2,
        "timeout": record.duration_s >= limits["request_timeout"] - 0.01,
    }.get(reason)
    if is_warranted is not None:
        assert is_warranted, f"lost: no cause for {reason}"
    elif reason == "overloaded" and not record.attempts:
        # While replicas are out, the lower priorities give way.
        is_short = any(world.was_troubled(name, 0, caller.ended_s) for name in world.sims)
        gives_way = is_short and tenant.get("priority") != "high"
        assert has_small_queue or gives_way, "lost: shed from a queue that had room"
    elif len(failed) < world.config["retry"]["attempts"] and len(record.attempts) < _MOST_ATTEMPTS:
        healthy = _healthy_throughout(world, caller)
        assert not (healthy and _can_be_saved(caller, tenant)), f"lost: with {healthy} healthy"


def _can_be_saved(caller, tenant):
    """As docs/failover.md promises."""
    ask, heard = caller.ask, caller.hearing.heard
    if not (heard.roles and ask.fields["stream"]):
        return True
    if caller.hearing.was_miswritten:
        return False
    if ask.kind == "tool call":
        return tenant.get("hold") != "nothing"
    return ask.kind == "text" or ask.fields["temperature"] == 0


def _healthy_throughout(world, caller):
    healthy = [
        name
        for name in world.replicas_of(caller.lane)
        if name in caller.fit_at_first
        and not world.was_troubled(name, caller.sent_s - _GRUDGE_S, caller.ended_s)
        and not world.sims[name].settings.max_waiting  # which may refuse, though healthy
    ]
    if not caller.hearing.heard.roles:
        return healthy
    # A few tokens may fit both versions.
    versions = {world.version_of(name) for name in healthy}
    return healthy if versions.issuperset(caller.hearing.versions) else []


def check_totals(world):
    records, callers = world.gateway.records, world.callers
    by_id = {record.id: record for record in records}
    assert len(by_id) == len(records) == len(callers), "record: not one for each request"
    for caller in callers:
        by_id.pop(caller.reply.headers.get("x-request-id"), None)
    unheard = [caller for caller in callers if "x-request-id" not in caller.reply.headers]
    assert len(by_id) == len(unheard), "record: an id that no record has"
    assert all(caller.reply.ending != "whole" for caller in unheard), "record: a reply has no id"
    for name, tenant in world.config["tenants"].items():
        if rate := tenant.get("rate"):
            _check_rate(rate, [record for record in records if record.tenant == name])


def _check_rate(rate, records):
    # A long prompt is admitted some time after it arrives, once an engine has counted it.
    served_s = sorted(r.time_s for r in records if r.outcome == "good" and r.input_tokens < 200)
    # One that was admitted and then got nothing is given back.
    refunds_s = [r.time_s + r.duration_s for r in records if r.reason in _REFUNDED]
    for first, from_s in enumerate(served_s):
        for count, until_s in enumerate(served_s[first:], 1):
            most = rate["burst"] + rate["per_second"] * (until_s - from_s) + 0.001
            most += sum(from_s <= at_s <= until_s for at_s in refunds_s)
            assert count <= most, f"limit: {count} requests in {until_s - from_s:.2f} s"
