"""What a tier's arithmetic does not show."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sqlalchemy import Connection

from backstay.config.schema import Config
from backstay.ledger import drills
from backstay.planning.layout import KINDS, Layout

_FAILOVERS = ("replica-kill", "node-loss", "zone-loss", "region-loss")
_DRILLS_READ = 200


def last_failover_drill_s(connection: Connection) -> float | None:
    """When one last passed. None while any one's latest run on a target is a failure."""
    found = [d for d in drills.recent(connection, _DRILLS_READ) if d.name in _FAILOVERS]
    latest = {(drill.name, drill.target): drill for drill in reversed(found)}
    if not all(drill.passed for drill in latest.values()):
        return None
    return max((drill.time_s for drill in found if drill.passed), default=None)


def cautions(config: Config, layout: Layout, drilled_s: float | None, now: float) -> list[str]:
    found = [*_uncounted(config, layout), *_unlabelled(config), *_assumed(config, layout)]
    if config.planning.gateways == 1:
        found.append(
            "there is a lone gateway, and callers lose every replica with it; "
            "run another in a second zone, and set planning.gateways"
        )
    if drilled_s is None:
        found.append("no failover drill is known to pass, or one last failed; run `backstay drill`")
    elif now - drilled_s > config.planning.drill_within:
        days = (now - drilled_s) / 86400
        found.append(f"a failover drill last passed {days:.1f} days ago; run `backstay drill`")
    return found


def _uncounted(config: Config, layout: Layout) -> Iterator[str]:
    if layout.out:
        yield f"not counted, since they take no requests now: {_listed(layout.out)}"
    if cold := [replica.label for replica in config.replicas if replica.cold_standby]:
        yield (
            f"cold standbys are not counted, since callers wait while they start: {_listed(cold)}; "
            "keep them running and serving"
        )
    for name, model in config.models.items():
        unused = {version.name for version in model.versions if not version.weight}
        own = (r for r in config.replicas if not r.models or name in r.models)
        if idle := [r.label for r in own if r.version in unused and not r.cold_standby]:
            yield (
                f"standbys get none of {name}'s traffic, so nothing shows that they can carry it: "
                f"{_listed(idle)}; give their version a weight"
            )


def _unlabelled(config: Config) -> Iterator[str]:
    bare = [r for r in config.replicas if not (r.node and r.zone and r.region)]
    if missing := [kind for kind in KINDS if any(not getattr(r, kind) for r in bare)]:
        yield (
            "unlabelled replicas are assumed to fail with any that they may be beside: "
            f"{_listed([r.label for r in bare])}; set their {', '.join(missing)}"
        )


def _assumed(config: Config, layout: Layout) -> Iterator[str]:
    members = [member for own in layout.models.values() for member in own]
    if unknown := list(dict.fromkeys(m.name for m in members if not m.is_known)):
        yield (
            f"capacity is unknown until a replica has been seen full: {_listed(unknown)}; "
            "set their tokens_per_second, or load them with `backstay replay`"
        )
    if layout.guessed:
        yield f"assumed to serve every model: {_listed(layout.guessed)}; list their `models`"
    if shared := [name for name, count in Counter(m.name for m in members).items() if count > 1]:
        yield (
            f"counted in full for each of several models: {_listed(shared)}; "
            "give --load the sum of those models' loads"
        )
    named = {lane.pool for lane in config.lanes} - {"default"}
    if len({r.pool if r.pool in named else None for r in config.replicas}) > 1:
        yield "pools are counted together, but a lane uses only its own; spread each over domains"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
