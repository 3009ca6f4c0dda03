"""Layouts for tests."""

from backstay.config.schema import Config
from backstay.planning import tiers
from backstay.planning.layout import layout_of


def replica(path, rate=100, **more):
    """`path` is region/zone/node, and a part may be empty."""
    labels = dict(zip(("region", "zone", "node"), path.split("/"), strict=True))
    return (
        {key: label for key, label in labels.items() if label} | {"tokens_per_second": rate} | more
    )


def config_of(*replicas, **more):
    own = [replica(r) if isinstance(r, str) else r for r in replicas]
    own = [{"url": f"http://127.0.0.1:{8000 + i}", "name": f"r{i}", **r} for i, r in enumerate(own)]
    return Config.model_validate({"replicas": own, **more})


def members_of(*replicas):
    (members,) = layout_of(config_of(*replicas)).models.values()
    return members


def plan(config, load):
    layout = layout_of(config)
    return tiers.report(config, layout, tiers.given_loads(str(load).split(), layout), [])


def random_replicas(draw, most, rates):
    return [
        replica("/".join(draw.choice(names) for names in ("eu", "xy", "12")), draw.choice(rates))
        for _ in range(draw.randint(2, most))
    ]
