"""The errors that no single value shows: clashes between settings, and files that do not load."""

import hashlib
import os
import re
import ssl
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from backstay.config.faults import Fault, Origins, Place
from backstay.config.schema import Config

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_WILDCARDS = {"0.0.0.0", "::"}

_Faults = Iterator[Fault]


def cross_faults(config: Config, origins: Origins, broken: set[str | int]) -> _Faults:
    """Run each check, unless it reads a top-level key that is already known to be `broken`."""
    for check, reads in _CHECKS.items():
        if broken.isdisjoint(reads):
            yield from check(config, origins)


def key_digest(key: str) -> str:
    if key.startswith("sha256:"):
        return key.removeprefix("sha256:")
    return hashlib.sha256(key.encode()).hexdigest()


def _repeats(values: Iterable[tuple[Place, Hashable]]) -> Iterator[tuple[Place, Place]]:
    """The place of each repeated value, with the place where it first stood."""
    first: dict[Hashable, Place] = {}
    for place, value in values:
        if first.setdefault(value, place) != place:
            yield place, first[value]


def _replicas(config: Config, origins: Origins) -> _Faults:
    def endpoint(url: str) -> Hashable:
        parts = urlsplit(url)
        return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80), parts.path

    replicas = [(("replicas", i), replica) for i, replica in enumerate(config.replicas)]
    same_url = dict(_repeats((place, endpoint(replica.url)) for place, replica in replicas))
    for place, first in same_url.items():
        other = origins.mention((*first, "url"))
        yield Fault((*place, "url"), f"this URL is also given by {other}; list each replica once")
    for place, first in _repeats((place, replica.label) for place, replica in replicas):
        if same_url.get(place) != first:
            other = origins.mention((*first, "name"))
            yield Fault((*place, "name"), f"this name is also given by {other}; rename one")


def _lanes(config: Config, origins: Origins) -> _Faults:
    lanes = list(enumerate(config.lanes))
    for place, first in _repeats((("lanes", i, "name"), lane.name) for i, lane in lanes):
        yield Fault(place, f"this name is also given by {origins.mention(first)}; rename one")
    sizes = {("lanes", i, "max_input_tokens"): lane.max_input_tokens for i, lane in lanes}
    for place, first in _repeats(sizes.items()):
        lane = f"the lane on {origins.mention(first)}"
        if place in origins.lines:
            yield Fault(place, f"{lane} has this size too; give each lane its own")
        else:
            yield Fault(place, f"{lane} has no size either; only one lane may leave it out")


def _pools(config: Config, origins: Origins) -> _Faults:
    pools = {replica.pool for replica in config.replicas}
    shared = pools - ({lane.pool for lane in config.lanes} - {"default"})
    for i, lane in enumerate(config.lanes):
        if lane.pool and lane.pool not in pools:
            known = ", ".join(sorted(pools)[:10])
            text = f"no replica is in the pool {lane.pool}; put one in it, or use one of: {known}"
            yield Fault(("lanes", i, "pool"), text)
        elif not lane.pool and not shared:
            text = (
                "this lane has no replica, since other lanes name every pool; "
                "give it a pool, or leave a replica in the pool default"
            )
            yield Fault(("lanes", i), text)


def _keys(config: Config, origins: Origins) -> _Faults:
    digests: list[tuple[Place, str]] = [
        (("tenants", name, "keys", i), key_digest(key))
        for name, tenant in config.tenants.items()
        for i, key in enumerate(tenant.keys)
    ]
    for place, digest in digests:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            mend = 'write what `printf %s "$KEY" | sha256sum` prints'
            yield Fault(place, f"sha256: is not followed by 64 hex digits; {mend}")
    for place, first in _repeats(digests):
        if place[1] != first[1]:
            other = f"tenant {first[1]} ({origins.mention(first)})"
            yield Fault(place, f"{other} has this key too; give each tenant its own")


def _aliases(config: Config, origins: Origins) -> _Faults:
    served = {name for replica in config.replicas for name in replica.models or ()}
    aliases: list[tuple[Place, str]] = [
        (("models", name, "aliases", i), alias)
        for name, model in config.models.items()
        for i, alias in enumerate(model.aliases)
    ]
    for place, alias in aliases:
        if alias in config.models or alias in served:
            yield Fault(place, f"{alias} is also a model's name; remove the alias")
    for place, first in _repeats(aliases):
        if place[1] != first[1]:
            other = f"{first[1]} ({origins.mention(first)})"
            yield Fault(place, f"this is also an alias of {other}; keep it for one model")


def _fallbacks(config: Config, origins: Origins) -> _Faults:
    for name, model in config.models.items():
        place: Place = ("models", name, "fallback")
        if model.fallback is None:
            continue
        if not (model.fallback.model or model.fallback.message):
            yield Fault(place, "there is nothing to fall back on; set model, message or both")
        elif model.fallback.model in (name, *model.aliases):
            yield Fault((*place, "model"), "this is the model itself; name another")


def _versions(config: Config, origins: Origins) -> _Faults:
    known = {replica.version for replica in config.replicas}
    for name, model in config.models.items():
        place: Place = ("models", name, "versions")
        versions = [((*place, i, "name"), own) for i, own in enumerate(model.versions)]
        for at, first in _repeats((at, own.name) for at, own in versions):
            yield Fault(at, f"this version is also on {origins.mention(first)}; list it once")
        for at, own in versions:
            if own.weight and own.name not in known:
                mend = "give a replica that `version`, or make the weight 0"
                yield Fault(at, f"no replica has the version {own.name}; {mend}")
        if versions and not any(own.weight for own in model.versions):
            yield Fault(place, "every weight is 0; give one version a weight")


def _objectives(config: Config, origins: Origins) -> _Faults:
    slos = list(enumerate(config.slos))
    for place, first in _repeats((("slos", i, "name"), slo.name) for i, slo in slos):
        yield Fault(place, f"this name is also given by {origins.mention(first)}; rename one")
    for i, slo in slos:
        yield from (Fault(("slos", i, key), text) for key, text in slo.clashes())
        if slo.calendar and "window" in slo.model_fields_set:
            yield Fault(("slos", i, "window"), "calendar also sets the window; keep one of the two")


def _objective_windows(config: Config, origins: Origins) -> _Faults:
    kept_s = config.ledger.keep_totals
    for i, slo in enumerate(config.slos):
        if slo.longest_period_s > kept_s:
            cause = f"the window is longer than ledger.keep_totals ({kept_s / 86400:g}d)"
            place: Place = ("slos", i, "calendar" if slo.calendar else "window")
            yield Fault(place, f"{cause}; shorten it, or keep totals longer")


def _objective_scopes(config: Config, origins: Origins) -> _Faults:
    promised = {name for name, tenant in config.tenants.items() if tenant.provisioned}
    aliases = {alias: name for name, model in config.models.items() for alias in model.aliases}
    for i, slo in enumerate(config.slos):
        place: Place = ("slos", i, "tenant")
        if slo.tenant and slo.tenant not in (config.tenants or ["default"]):
            known = ", ".join(sorted(config.tenants)[:10])
            mend = f"use one of: {known}" if known else "add it under tenants"
            yield Fault(place, f"there is no tenant {slo.tenant}; {mend}")
        elif slo.kind == "throughput" and not (slo.tenant in promised if slo.tenant else promised):
            mend = "name a tenant that has `provisioned`"
            yield Fault(place, f"throughput is counted against a tenant's promise; {mend}")
        if slo.model in aliases:
            text = f"requests are counted under a model's own name; write {aliases[slo.model]}"
            yield Fault(("slos", i, "model"), text)


def _location(config: Config, origins: Origins) -> _Faults:
    zone, region = config.location.zone, config.location.region
    if region and all(replica.region != region for replica in config.replicas):
        text = f"no replica is in the region {region}; put one in it, or remove this key"
        yield Fault(("location", "region"), text)
    elif zone and not region:
        regions = {replica.region for replica in config.replicas if replica.zone == zone}
        if len(regions) != 1:
            cause = "several regions have a" if regions else "no replica is in the"
            mend = "set location.region too" if regions else "mend it, or set location.region too"
            yield Fault(("location", "zone"), f"{cause} zone {zone}; {mend}")


def _tokenizers(config: Config, origins: Origins) -> _Faults:
    for name, model in config.models.items():
        path = model.tokenizer or ""
        if os.path.isabs(path) and not os.path.exists(path):
            yield Fault(("models", name, "tokenizer"), f"there is no folder {path}; mend the path")


def _server_tls(config: Config, origins: Origins) -> _Faults:
    if config.tls:
        yield from _key_pair(("tls",), config.tls.cert, config.tls.key)


def _replica_tls(config: Config, origins: Origins) -> _Faults:
    # Replicas often share one bundle, and a large one is slow to load.
    first = {replica.tls: i for i, replica in reversed(list(enumerate(config.replicas)))}
    for tls, i in first.items():
        place: Place = ("replicas", i, "tls")
        if tls.ca:
            yield from _certificates((*place, "ca"), tls.ca)
        if tls.cert:
            yield from _key_pair(place, tls.cert, tls.key)
        elif tls.key:
            yield Fault((*place, "key"), "a key needs its certificate; set cert too")


def _unreadable(place: Place, path: Path) -> _Faults:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        # The path is not shown, since a pasted private key would be.
        mend = "give a PEM file's path, absolute or from the config's folder"
        yield Fault(place, f"the file is missing or unreadable; {mend}")


def _certificates(place: Place, path: Path) -> _Faults:
    if faults := list(_unreadable(place, path)):
        yield from faults
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        yield Fault(place, f"{path} holds no certificate that loads; give one in PEM form")


def _key_pair(place: Place, cert: Path, key: Path | None) -> _Faults:
    faults = list(_certificates((*place, "cert"), cert))
    faults += _unreadable((*place, "key"), key) if key else ()
    yield from faults
    if faults:
        return
    try:
        # With no password given, OpenSSL would ask the terminal for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        text = f"{key or cert} holds no private key that loads; give an unencrypted PEM key"
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            text = "the key is not the certificate's; give a matching pair"
        elif reason and reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            text = "OpenSSL finds the key or its certificate too weak; issue a stronger pair"
        yield Fault((*place, "key"), text)


def _bodies(config: Config, origins: Origins) -> _Faults:
    memory, size = config.limits.body_memory, config.limits.max_body_size
    if memory < size:
        key = "body_memory" if "body_memory" in config.limits.model_fields_set else "max_body_size"
        cause = f"body_memory ({memory:,} bytes) is below max_body_size ({size:,})"
        yield Fault(("limits", key), f"{cause}; raise the first or lower the second")


def _addresses(config: Config, origins: Origins) -> _Faults:
    gateway, admin = config.listen, config.admin.listen
    hosts = {"127.0.0.1" if host == "localhost" else host for host in (gateway.host, admin.host)}
    if gateway.port == admin.port != 0 and (len(hosts) == 1 or hosts & _WILDCARDS):
        places: list[Place] = [("admin", "listen"), ("listen",)]
        given = [p for p in places if p in origins.flags] + [
            p for p in places if p in origins.lines
        ]
        text = f"the gateway ({gateway}) and the admin port ({admin}) clash; change one's port"
        yield Fault(given[0], text)


def _open_gateway(config: Config, origins: Origins) -> _Faults:
    if not (config.listen.is_loopback or config.tenants or config.allow_unauthenticated):
        text = (
            f"anyone who reaches {config.listen} could use the models; add tenants with keys, "
            "listen on 127.0.0.1, or set `allow_unauthenticated: true` in the config"
        )
        yield Fault(("listen",), text)


def _open_admin(config: Config, origins: Origins) -> _Faults:
    admin = config.admin
    if not (admin.listen.is_loopback or admin.token or admin.allow_unauthenticated):
        text = (
            f"anyone who reaches {admin.listen} could read the admin port; set admin.token, "
            "listen on 127.0.0.1, or set `admin.allow_unauthenticated` in the config"
        )
        yield Fault(("admin", "listen"), text)


def _cors(config: Config, origins: Origins) -> _Faults:
    for i, origin in enumerate(config.cors.origins):
        if not _ORIGIN.fullmatch(origin):
            mend = 'write scheme://host[:port] with no path or trailing /, or "*" alone'
            yield Fault(("cors", "origins", i), f"this is not an origin; {mend}")


def _state(config: Config, origins: Origins) -> _Faults:
    if os.path.exists(config.state) and not os.path.isdir(config.state):
        yield Fault(("state",), f"{config.state} is a file; name a folder")


_CHECKS: dict[Callable[[Config, Origins], _Faults], tuple[str, ...]] = {
    _replicas: ("replicas",),
    _lanes: ("lanes",),
    _pools: ("replicas", "lanes"),
    _keys: ("tenants",),
    _aliases: ("models",),
    _fallbacks: ("models",),
    _versions: ("models", "replicas"),
    _objectives: ("slos",),
    _objective_windows: ("slos", "ledger"),
    _objective_scopes: ("slos", "tenants", "models"),
    _location: ("location", "replicas"),
    _tokenizers: ("models",),
    _server_tls: ("tls",),
    _replica_tls: ("replicas",),
    _bodies: ("limits",),
    _addresses: ("listen", "admin"),
    _open_gateway: ("listen", "tenants", "allow_unauthenticated"),
    _open_admin: ("admin",),
    _cors: ("cors",),
    _state: ("state",),
}
