"""What each replica cost an hour, and when. A change adds to this history and never edits it."""

from collections import Counter
from fractions import Fraction
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, delete, select, update

from backstay.backends.database import insert_rows
from backstay.config.schema import Config, Replica
from backstay.ledger.cost.tables import fleet
from backstay.records.status import GatewayStatus

FOREVER_MS = 2**62


class Terms(msgspec.Struct, frozen=True):
    """Numbers are fractions as text, since a third of a GPU has no exact decimal."""

    gpus: str
    per_hour: str | None  # for all of its GPUs
    currency: str
    is_assumed: bool  # its config does not say how many GPUs it has
    models: tuple[str, ...] = ()


class Stay(NamedTuple):
    """A time that a replica spent in the config, on the same terms."""

    from_ms: int
    until_ms: int
    terms: Terms
    is_backdated: bool = False  # its price was set only later


def terms_of(config: Config) -> dict[str, Terms]:
    """Replicas that list the same GPU have equal shares of it."""
    sharers = Counter(gpu for replica in config.replicas for gpu in _listed(replica))
    found = {}
    for replica in config.replicas:
        if isinstance(replica.gpus, int):
            gpus = Fraction(replica.gpus)
        else:
            gpus = Fraction(sum(Fraction(1, sharers[gpu]) for gpu in _listed(replica)) or 1)
        price = config.costs.gpu_hour if replica.gpu_hour is None else replica.gpu_hour
        per_hour = None if price is None else str(gpus * Fraction(price))
        found[replica.label] = Terms(str(gpus), per_hour, config.costs.currency, replica.gpus == [])
    return found


def _listed(replica: Replica) -> set[tuple[str, str]]:
    """A UUID names one GPU anywhere. An index, or any other name, does so only on its machine."""
    machine = replica.node or urlsplit(replica.url).hostname or ""
    machine = "127.0.0.1" if machine in ("localhost", "::1") else machine
    names = [] if isinstance(replica.gpus, int) else [name.lower() for name in replica.gpus]
    return {
        ("" if name.startswith(("gpu-", "mig-")) and len(name) > 7 else machine, name)
        for name in names
    }


def note(
    connection: Connection, config: Config, gateway: GatewayStatus | None, at_s: float
) -> None:
    """End the stays that this config changes, and begin their successors."""
    c = fleet.c
    rows = connection.execute(select(fleet).where(c.until_ms.is_(None)))
    current = {row.replica: (row.from_ms, _decode(row.terms)) for row in rows}
    served = {
        replica.name: tuple(sorted(model.name for model in replica.models if not model.parent))
        for replica in (gateway.replicas if gateway else ())
    }
    wanted = terms_of(config)
    for name in wanted | current:
        from_ms, old = current.get(name, (0, None))
        if new := wanted.get(name):
            new = replace(new, models=served.get(name) or (old.models if old else ()))
        if new == old:
            continue
        at_ms = max(from_ms, int(at_s * 1000))  # the clock may have been set back
        if old and new and replace(new, models=()) == old:
            at_ms = from_ms  # all that is new is that its models are known
        connection.execute(delete(fleet).where(c.replica == name, c.from_ms >= at_ms))
        ending = update(fleet).where(c.replica == name, c.until_ms.is_(None) | (c.until_ms > at_ms))
        connection.execute(ending.values(until_ms=at_ms))
        if new:
            insert_rows(connection, fleet, [(name, at_ms, None, msgspec.json.encode(new).decode())])


def history(connection: Connection, currency: str, given: Config | None) -> dict[str, list[Stay]]:
    """Oldest first. The first fleet reaches back to the beginning.

    A stay with no price in this currency takes the replica's next one, or else that of `given`.
    """
    found: dict[str, list[Stay]] = {}
    rows = connection.execute(select(fleet).order_by(fleet.c.from_ms)).all()
    for name, from_ms, until_ms, terms in rows:
        since_ms = 0 if from_ms == rows[0].from_ms else from_ms
        found.setdefault(name, []).append(Stay(since_ms, until_ms or FOREVER_MS, _decode(terms)))
    offered = terms_of(given) if given else {}
    if not rows:
        return {name: [Stay(0, FOREVER_MS, terms, True)] for name, terms in offered.items()}
    for name, stays in found.items():
        later = offered.get(name)
        for i, stay in reversed(list(enumerate(stays))):
            if stay.terms.per_hour is not None and stay.terms.currency == currency:
                later = stay.terms
            elif later and later.per_hour is not None:
                terms = _priced(stay.terms, later)
                stays[i] = stay._replace(terms=terms, is_backdated=True)
            else:
                stays[i] = stay._replace(terms=replace(stay.terms, per_hour=None))
    return found


def _priced(terms: Terms, later: Terms) -> Terms:
    """It keeps its own GPUs, if it said how many it had."""
    if terms.is_assumed or not Fraction(later.gpus):
        return replace(later, models=terms.models)
    per_gpu = Fraction(later.per_hour or 0) / Fraction(later.gpus)
    return replace(terms, per_hour=str(per_gpu * Fraction(terms.gpus)))


def _decode(terms: str) -> Terms:
    return msgspec.json.decode(terms, type=Terms)
