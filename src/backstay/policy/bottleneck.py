"""Says what holds a model back.

A queue that grows or stands, with KV memory nearly full, means memory. With KV memory to spare it
means compute. But neither is so if a configured limit keeps requests from the engines.
"""

from collections.abc import Sequence
from statistics import fmean

from backstay.records.bottleneck import Bottleneck, Bound, Pressure
from backstay.records.status import ModelDemand, ReplicaStatus

KV_HIGH = 0.8
_BRIEF_S = 1.0
_FOR_MEMORY = "shorten the context, keep KV in FP8, or add a KV tier"
_NO_REPLICA = "bring its replicas back"
_LIMITS = {
    "lane_concurrency": "its lane's concurrency",
    "global_concurrency": "limits.global_concurrency",
    "max_batch_tokens": "max_batch_tokens",
}
_OPENINGS: dict[Bound, str] = {
    "limited": "is held by a configured limit, not by its engines",
    "unknown": "cannot be judged",
}


def pressure(
    demand: ModelDemand,
    replicas: Sequence[ReplicaStatus],
    queue_before: tuple[int, ...] = (),
    before_s: float = 0.0,
) -> Pressure:
    ready = [replica for replica in replicas if replica.name in demand.ready]
    # An idle pool must not hide a full one.
    awaited = [r for r in ready if r.name in demand.awaited or r.load.waiting] or ready
    kv_uses = [r.load.kv_use for r in awaited if r.load.kv_use is not None]
    return Pressure(
        replicas_ready=len(ready),
        running=demand.running,
        queued=demand.queued,
        engine_waiting=sum(replica.load.waiting or 0 for replica in ready),
        longest_wait_s=demand.longest_wait_s,
        queue_before=queue_before,
        before_s=before_s,
        kv_use=fmean(kv_uses) if kv_uses else None,
        hold=demand.hold,
    )


def judge(model: str, now: Pressure) -> Bottleneck:
    verdict, cause, action = _decide(now)
    opening = _OPENINGS.get(verdict, f"is {verdict}")
    facts = ", ".join(filter(None, (_queue(now), _kv(now), cause)))
    return Bottleneck(model, verdict, f"{model} {opening}: {facts}; {action}.", action, now)


def _decide(now: Pressure) -> tuple[Bound, str, str]:
    queue = now.queued + now.engine_waiting
    is_kv_high = now.kv_use is not None and now.kv_use >= KV_HIGH
    if not now.replicas_ready or now.hold == "no_replica":
        return (
            "unknown",
            "no replica can take them" if queue else "no replica is ready",
            _NO_REPLICA,
        )
    if cause := _why_harmless(now, queue):
        action = (
            "nothing to do yet, but KV memory is nearly full" if is_kv_high else "nothing to do"
        )
        return "fine", cause if queue else "", action
    # Where the engines queue or are full as well, a higher limit would only move the queue.
    if now.hold in _LIMITS and now.engine_waiting < _few(now) and not is_kv_high:
        return "limited", "", f"raise {_LIMITS[now.hold]}, or accept the wait"
    if is_kv_high:
        return "memory-bound", "", _FOR_MEMORY
    if now.hold == "kv_tokens":
        return "memory-bound", "the next prompt does not fit in what is left", _FOR_MEMORY
    if now.kv_use is None:
        return "unknown", "so memory cannot be told from compute", "add replicas, which helps both"
    if now.hold == "max_concurrency" and not now.engine_waiting:
        action = "add replicas, or raise max_concurrency if their engines can run more"
        return "compute-bound", "its replicas are at their max_concurrency", action
    return "compute-bound", "", "add replicas"


def _why_harmless(now: Pressure, queue: int) -> str:
    if not queue:
        return "there is no queue"
    before = now.queue_before
    if before and queue <= before[0] / 2 and queue <= before[-1]:
        return "the queue is draining"
    # A busy engine always has a request or two waiting for their prefill, and never the same.
    is_lasting = bool(before) and all(before[-2:]) and queue > now.running / 10
    has_stood = now.longest_wait_s >= _BRIEF_S or is_lasting
    return "the wait is brief" if not has_stood and queue <= _few(now) else ""


def _few(now: Pressure) -> int:
    """As many as may simply be waiting for their prefill."""
    return max(1, now.running // 4)


def _queue(now: Pressure) -> str:
    queue = now.queued + now.engine_waiting
    if not queue:
        return f"{now.running:,} running, none waiting"
    details = [f"{now.engine_waiting:,} of them in the engines"] if now.engine_waiting else []
    if now.queue_before:
        details.append(f"was {now.queue_before[0]:,} about {max(1, round(now.before_s))} s ago")
    if now.queued:
        details.append(f"longest {now.longest_wait_s:.1f} s")
    return f"{now.running:,} running, {queue:,} waiting ({', '.join(details)})"


def _kv(now: Pressure) -> str:
    return "KV use unknown" if now.kv_use is None else f"KV use {now.kv_use:.0%}"
