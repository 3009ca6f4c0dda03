"""A scheduler with ready replicas, for tests on an injected clock."""

from backstay.config.schema import Config
from backstay.policy.scheduler import Scheduler
from backstay.policy.ticket import Ticket


def scheduler(*slots, models=("m",), **config):
    replicas = [
        {
            "url": f"http://replica-{n}",
            "name": "abcdefgh"[n],
            "max_concurrency": most,
            "models": models,
        }
        for n, most in enumerate(slots)
    ]
    made = Scheduler(Config.model_validate({"replicas": replicas, **config}))
    for replica in made.replicas:
        replica.state = "ready"
    return made


def ticket(tenant="t", user="", *, priority=1, tokens=10, model="m", **fields):
    return Ticket((tenant, user), priority, tokens=tokens, route=(model, 0), **fields)
