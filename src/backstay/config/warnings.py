"""Settings that are valid but weak, or that cannot do what they seem to."""

import math
from collections.abc import Collection, Iterator
from itertools import pairwise
from urllib.parse import urlsplit

from backstay.config.burn_rules import cautions
from backstay.config.crosschecks import key_digest
from backstay.config.faults import Place, dotted, printable
from backstay.config.schema import Config, Lane, Limits, Tenant
from backstay.config.values import Address

MIN_KEY_LENGTH = 16


def weak_settings(config: Config, written: Collection[Place] = ()) -> list[str]:
    """One line each, as `key.path: cause; mend`. `written` is `load_file`'s, where there is one."""
    found = (
        *_redundancy(config),
        *_secrets(config, written),
        *_exposure(config),
        *_observed(config),
        *_limits(config),
        *_lanes(config),
        *_objectives(config),
        *(f"slos: {text}" for objective in config.slos for text in cautions(objective)),
    )
    return [printable(warning) for warning in found]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _enforced(section: Limits | Lane, key: str) -> float | None:
    observed = section.observe is True or key in (section.observe or ())
    return None if observed else getattr(section, key)


def _redundancy(config: Config) -> Iterator[str]:
    if len(config.replicas) == 1:
        yield "replicas: there is one replica, so nothing takes over when it fails; add a second"
        return
    if config.retry.attempts == 1:
        yield "retry.attempts: a failed request is never tried on another replica; allow 2 or more"
    named = {lane.pool for lane in config.lanes}
    pools = {replica.pool for replica in config.replicas}
    shared = pools - (named - {"default"})
    for lane in config.lanes:
        usable = {lane.pool} if lane.pool else shared
        if sum(replica.pool in usable for replica in config.replicas) == 1:
            yield (
                f"lanes: {lane.name} has one replica, so nothing takes over when it fails; "
                "add a second to its pool"
            )
    if config.lanes and None not in named and (idle := sorted(pools - named)):
        yield f"replicas: no lane uses the pool {_some(idle)}, so it stays idle; name it in one"


def _secrets(config: Config, written: Collection[Place]) -> Iterator[str]:
    keys: dict[Place, str] = {
        ("tenants", name, "keys", i): key
        for name, tenant in config.tenants.items()
        for i, key in enumerate(tenant.keys)
    }
    token = config.admin.token
    if token and key_digest(token) in map(key_digest, keys.values()):
        yield "admin.token: a tenant has it as a key, and so is an operator; make a separate token"
    plain = {place: key for place, key in keys.items() if not key.startswith("sha256:")}
    if token:
        plain["admin", "token"] = token
    if read_token := config.admin.read_token:
        plain["admin", "read_token"] = read_token
        if read_token == token:
            yield "admin.read_token: it is the admin token, and so can change things; make another"
    if short := [dotted(place) for place, key in plain.items() if len(key) < MIN_KEY_LENGTH]:
        yield (
            f"{_some(short)}: under {MIN_KEY_LENGTH} characters, and so open to guessing; "
            "make one with `openssl rand -hex 24`"
        )
    places = [*plain, *(("replicas", i, "api_key") for i in range(len(config.replicas)))]
    places += (("alerts", "receivers", name, "token") for name in config.alerts.receivers)
    if exposed := [dotted(place) for place in places if place in written]:
        yield (
            f"{_some(exposed)}: in the file as plain text; "
            "use ${NAME}, or sha256:HEX for a tenant's key"
        )


def _exposure(config: Config) -> Iterator[str]:
    if not config.listen.is_loopback:
        if not config.tenants:
            yield f"listen: anyone who reaches {config.listen} can use the models; add tenants"
        elif not config.tls:
            yield (
                f"listen: keys reach {config.listen} over plain HTTP; "
                "set tls, unless a proxy in front ends TLS"
            )
    if not config.admin.listen.is_loopback and config.admin.allow_unauthenticated:
        yield (
            f"admin.allow_unauthenticated: anyone who reaches {config.admin.listen} can read "
            "status and metrics; remove it, and set admin.token"
        )
    if "*" in config.cors.origins and not config.tenants:
        yield "cors.origins: with * and no keys, any web page can use the models; list the origins"
    unverified, unused, bare = [], [], []
    for replica in config.replicas:
        url, tls = urlsplit(replica.url), replica.tls
        if url.scheme == "https":
            unverified += [] if tls.verify else [replica.label]
        else:
            unused += [replica.label] if tls.ca or tls.cert else []
            remote = not Address(url.hostname or "", 0).is_loopback
            bare += [replica.label] if replica.api_key and remote else []
    if unverified:
        yield f"replicas: with `verify: false` anyone can pose as {_some(unverified)}; set tls.ca"
    if unused:
        yield f"replicas: tls does nothing for {_some(unused)}; write https:// in the URL"
    if bare:
        yield f"replicas: the api_key of {_some(bare)} travels over plain HTTP; use https://"


def _observed(config: Config) -> Iterator[str]:
    sections: dict[str, Limits | Lane | Tenant] = {"limits": config.limits}
    sections |= {f"lanes[{i}]": lane for i, lane in enumerate(config.lanes)}
    sections |= {f"tenants.{name}": tenant for name, tenant in config.tenants.items()}
    if observing := [f"{path}.observe" for path, section in sections.items() if section.observe]:
        yield f"{_some(observing)}: limits are counted but not enforced; remove it to enforce them"


def _objectives(config: Config) -> Iterator[str]:
    versions = {replica.version for replica in config.replicas}
    is_listed = all(replica.models for replica in config.replicas)
    models = {name for replica in config.replicas for name in replica.models or ()}
    for i, slo in enumerate(config.slos):
        if slo.version and slo.version not in versions:
            yield f"slos[{i}].version: no replica has the version {slo.version}; check the name"
        if slo.model and is_listed and slo.model not in models:
            yield f"slos[{i}].model: no replica serves {slo.model}; check the name"


def _limits(config: Config) -> Iterator[str]:
    limits = config.limits
    longest = _enforced(limits, "max_input_tokens")
    batch = _enforced(limits, "max_batch_tokens")
    if longest and batch and batch < longest:
        yield (
            f"limits.max_batch_tokens: {batch} is below max_input_tokens ({longest}), so a long "
            "prompt waits for an empty replica; raise it"
        )
    user, total = _enforced(limits, "per_user_concurrency"), _enforced(limits, "global_concurrency")
    if user and total and user >= total:
        yield (
            f"limits.per_user_concurrency: one user may hold all {total} places of "
            "global_concurrency; lower it"
        )


def _lanes(config: Config) -> Iterator[str]:
    limits = config.limits
    lanes = sorted(config.lanes, key=lambda lane: lane.max_input_tokens or math.inf)
    if lanes and (longest := _enforced(limits, "max_input_tokens")):
        if (_enforced(lanes[-1], "max_input_tokens") or math.inf) < longest:
            yield (
                f"limits.max_input_tokens: no lane takes more than {lanes[-1].max_input_tokens} "
                f"tokens, so {longest} is never reached; widen the lane {lanes[-1].name}"
            )
        for shorter, lane in pairwise(lanes):
            if (shorter.max_input_tokens or 0) >= longest:
                yield (
                    f"lanes: no prompt reaches {lane.name}, since {shorter.name} takes all up to "
                    f"limits.max_input_tokens ({longest}); raise that limit or remove the lane"
                )
    total = _enforced(limits, "global_concurrency")
    asked = sum(_enforced(lane, "concurrency") or 0 for lane in lanes)
    if total and asked > total:
        yield (
            f"lanes: their concurrency adds up to {asked}, more than limits.global_concurrency "
            f"({total}), so they cannot all be full at once; lower theirs or raise it"
        )
    deadline_s = _enforced(limits, "request_timeout")
    for lane in lanes:
        if deadline_s and lane.timeout and lane.timeout > deadline_s:
            yield (
                f"lanes: the timeout of {lane.name} ({lane.timeout:g}s) is never reached, since "
                f"limits.request_timeout is {deadline_s:g}s; raise that or lower the lane's"
            )
