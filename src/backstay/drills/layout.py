"""What a user's config becomes in a drill: its shape and settings, and none of its addresses."""

from collections.abc import Iterable
from typing import NamedTuple

from backstay.config.schema import Config, EngineName, Replica, Tenant
from backstay.policy.lanes import build_lanes
from backstay.policy.limit import Limit
from backstay.records.problem import Problem
from backstay.sim.settings import ENGINES, SimSettings

MOST_REPLICAS = 200
CALLERS, FLOOD = "drill-callers", "drill-flood"  # tenants, and their keys
SHORT_WORDS = 4

_BASE = "drill-base"
_USUAL_SLOTS = 16
_FLEET_SLOTS = 48  # what one process can fill, beside its gateway and callers
_LONGEST_STEADY_TOKENS = 32_768
# Only these are copied, so a section that names a host or a secret is never in force.
_KEPT = (
    *("poll_interval", "priority_ageing", "location", "limits", "lanes"),
    *("retry", "failover", "ejection", "hedging", "breaker", "canary"),
)


class Route(NamedTuple):
    """A kind of request, and the replicas that may serve it."""

    model: str
    words: int
    replicas: frozenset[str]


class Layout:
    def __init__(self, config: Config, *, is_shrunk: bool) -> None:
        if len(config.replicas) > MOST_REPLICAS:
            raise Problem(
                f"a drill simulates at most {MOST_REPLICAS} replicas, and the config has "
                f"{len(config.replicas)}; drill a copy that keeps a few in each zone"
            )
        self.config = config
        self.replicas = {own.label: own for own in config.replicas}
        self.slots = {
            name: own.max_concurrency or _USUAL_SLOTS for name, own in self.replicas.items()
        }
        if is_shrunk:
            share = min(1, _FLEET_SLOTS / sum(self.slots.values()))
            self.slots = {name: max(min(n, 4), int(n * share)) for name, n in self.slots.items()}
        listed = [name for own in config.replicas for name in own.models or ()]
        unlisted = [name for name in config.models if name not in listed] or listed[:1] or ["sim"]
        self.models = {name: own.models or unlisted for name, own in self.replicas.items()}
        # A simulated engine has one base model, so more than one are all adapters of the same.
        self._has_adapters = any(len(models) > 1 for models in self.models.values())
        self.lanes = build_lanes(config)
        limits = config.limits
        own_limit = Limit("max_input_tokens", limits.max_input_tokens, limits.observe)
        self.max_input_tokens = min(own_limit.enforced, self.lanes[-1].size.enforced)
        self.routes = self._routes()

    def room(self, replicas: Iterable[str]) -> int:
        return sum(self.slots[name] for name in replicas)

    def left_after(self, lost: Iterable[str]) -> int:
        """The slots that the worst-off kind of request would still have."""
        gone = set(lost)
        return min(self.room(route.replicas - gone) for route in self.routes)

    def engine(self, name: str) -> SimSettings:
        own, models = self.replicas[name], self.models[name]
        return SimSettings(
            engine=engine if (engine := self._dialect(own)) in ENGINES else "vllm",
            model=_BASE if self._has_adapters else models[0],
            adapters=tuple(models) if self._has_adapters else (),
            slots=self.slots[name],
            context_tokens=max(2, own.context_tokens or SimSettings.context_tokens),
            answer_tokens=256,
        )

    def twin(self, urls: dict[str, str]) -> Config:
        config = self.config
        return Config(
            replicas=[self._replica(name, url) for name, url in urls.items()],
            models={k: v.model_copy(update={"tokenizer": None}) for k, v in config.models.items()},
            tenants={CALLERS: Tenant(keys=[CALLERS]), FLOOD: Tenant(keys=[FLOOD], priority="low")},
            **{name: getattr(config, name) for name in _KEPT},
        )

    def _dialect(self, own: Replica) -> EngineName:
        if own.engine == "llamacpp" and self._has_adapters:  # it serves one model to any name
            return "vllm"
        # The simulator has no Ollama dialect, and the gateway does as little for this one.
        return "openai" if own.engine == "ollama" else own.engine or "vllm"

    def _replica(self, name: str, url: str) -> Replica:
        own = self.replicas[name]
        return Replica(
            url=url,
            name=name,
            engine=self._dialect(own),
            models=[_BASE] * self._has_adapters + self.models[name],  # canaries ask the base
            context_tokens=own.context_tokens,
            max_concurrency=self.slots[name],
            max_batch_tokens=own.max_batch_tokens,
            pool=own.pool,
            version=own.version,
            node=own.node,
            zone=own.zone,
            region=own.region,
        )

    def _routes(self) -> list[Route]:
        """Each model's shortest prompt, and a longer one for each lane with other replicas."""
        routes: dict[tuple[str, frozenset[str]], Route] = {}
        words: float = SHORT_WORDS
        for lane in self.lanes:
            if words > min(self.max_input_tokens, _LONGEST_STEADY_TOKENS):
                break
            serving: dict[str, set[str]] = {}
            for name, own in self.replicas.items():
                if own.pool in lane.pools:
                    for model in self.models[name]:
                        serving.setdefault(model, set()).add(name)
            for model, names in serving.items():
                route = Route(model, int(words), frozenset(names))
                routes.setdefault((model, route.replicas), route)
            words = lane.size.value + 1
        if not routes:
            raise Problem("no lane takes a drill's prompts; raise max_input_tokens")
        return list(routes.values())
