"""Which replicas serve which model, under which names."""

import math

from backstay.config.schema import Config
from backstay.config.schema import Model as ModelConfig
from backstay.policy.lanes import Lane
from backstay.policy.replica import Replica

_DEFAULTS = ModelConfig()


class Model:
    __slots__ = ("by_lane", "contexts", "image_tokens", "name", "parent", "replicas", "tokenizer")

    def __init__(self, name: str, replicas: list[Replica], lanes: list[Lane], config: Config):
        self.name = name
        self.replicas = replicas
        self.by_lane = [[r for r in replicas if r.pool in lane.pools] for lane in lanes]
        served = [replica.models[name] for replica in replicas]
        # Shortest first. A replica that does not say is taken at its word that anything fits.
        self.contexts = sorted({model.context_tokens or math.inf for model in served})
        self.parent = next((model.parent for model in served if model.parent), None)
        own, base = config.models.get(name), config.models.get(self.parent or "")
        self.tokenizer = (own and own.tokenizer) or (base and base.tokenizer) or None
        self.image_tokens = (own or base or _DEFAULTS).image_tokens

    @property
    def context_tokens(self) -> int | None:
        return next((int(c) for c in reversed(self.contexts) if c < math.inf), None)


class Catalog:
    def __init__(self, config: Config, replicas: list[Replica], lanes: list[Lane]) -> None:
        self._config = config
        self._replicas = replicas
        self._lanes = lanes
        self.models: dict[str, Model] = {}  # by name and by alias
        self.serving: dict[tuple[str, int], list[Replica]] = {}  # by model and lane
        self.rebuild()

    def reconfigure(self, config: Config, replicas: list[Replica]) -> None:
        self._config, self._replicas = config, replicas
        self.rebuild()

    def rebuild(self) -> None:
        """Call when any replica's models have changed."""
        serving: dict[str, list[Replica]] = {}
        aliases = {}
        for replica in self._replicas:
            for name, served in replica.models.items():
                serving.setdefault(name, []).append(replica)
                aliases.update(dict.fromkeys(served.aliases, name))
        models = {
            name: Model(name, replicas, self._lanes, self._config)
            for name, replicas in serving.items()
        }
        self.serving = {
            (name, lane): replicas
            for name, model in models.items()
            for lane, replicas in enumerate(model.by_lane)
        }
        self.models = {alias: models[name] for alias, name in aliases.items()} | models
        for name, own in self._config.models.items():
            if name in self.models:
                self.models.update(dict.fromkeys(own.aliases, self.models[name]))

    def sole_model(self) -> Model | None:
        models = set(self.models.values())
        return models.pop() if len(models) == 1 else None

    def is_only_model(self, name: str) -> bool:
        """Whether neither a replica nor the config knows of another."""
        named = (self.models.get(key) for key in self._config.models)
        return all(model and model.name == name for model in (*self.models.values(), *named))

    def may_appear(self, name: str | None) -> bool:
        """Whether a replica that has not yet said what it serves might serve this."""
        named = any(name in (key, *own.aliases) for key, own in self._config.models.items())
        return not self.models or (named and not all(r.models for r in self._replicas))
