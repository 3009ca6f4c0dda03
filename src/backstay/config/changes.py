"""How one config differs from the last, and which differences need a restart. No value is told."""

from collections.abc import Iterator, Mapping

from backstay.config.schema import Config, Section
from backstay.records.problem import Problem


def refuse_fixed(old: Config, new: Config) -> None:
    """Raises a Problem that names each key that differs and cannot change while running."""
    fixed = {
        "listen": old.listen != new.listen,
        "admin.listen": old.admin.listen != new.admin.listen,
        "state": old.state != new.state,
        "whether there is tls": (old.tls is None) != (new.tls is None),
        # A request in flight knows its lane by number.
        "the number of lanes": max(1, len(old.lanes)) != max(1, len(new.lanes)),
    }
    if keys := [key for key, differs in fixed.items() if differs]:
        raise Problem(
            f"{', '.join(keys)} cannot change while Backstay runs; undo that, or restart serve"
        )


def changes(old: Config, new: Config) -> list[str]:
    """Such as `limits.max_input_tokens changed` and `replicas.a added`."""
    return list(_between(_parts(old), _parts(new), ""))


def _parts(config: Config) -> dict[str, object]:
    return dict(config) | {
        "replicas": {replica.label: replica for replica in config.replicas},
        "lanes": {lane.name: lane for lane in config.lanes},
    }


def _between(old: Mapping[str, object], new: Mapping[str, object], prefix: str) -> Iterator[str]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if key not in old or key not in new:
            yield f"{prefix}{key} {'added' if key in new else 'removed'}"
        elif isinstance(before, Section | dict) and isinstance(after, Section | dict):
            yield from _between(_fields(before), _fields(after), f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key} changed"


def _fields(part: Section | dict[str, object]) -> dict[str, object]:
    """`dict(tenant)` would take its field `keys` for a mapping's method."""
    return part if isinstance(part, dict) else dict(iter(part))
