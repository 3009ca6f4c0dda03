"""Puts an operator's rollbacks in force, and says how each model's traffic is split."""

from backstay.gateway import events
from backstay.policy.scheduler import Scheduler
from backstay.policy.split import Split
from backstay.records.advice import Rollback
from backstay.records.status import SplitStatus, VersionStatus


class Versions:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._rollbacks: dict[str, Rollback] = {}

    def roll_back(self, rollbacks: dict[str, Rollback]) -> None:
        for model in self._rollbacks.keys() - rollbacks.keys():
            events.tell(events.event("reload", model, f"model {model!r} is no longer rolled back"))
        for model, rollback in rollbacks.items():
            if rollback != self._rollbacks.get(model):
                line = f"model {model!r} is rolled back to version {rollback.version!r}"
                events.tell(events.event("reload", model, line, time_s=rollback.since_s))
        self._rollbacks = rollbacks
        self._scheduler.roll_back({model: own.version for model, own in rollbacks.items()})

    def splits(self) -> list[SplitStatus]:
        return [self._status(*named) for named in self._scheduler.placement.splits.items()]

    def warnings(self) -> list[str]:
        splits = self._scheduler.placement.splits
        idle = [
            f"model {model!r} is rolled back to {rollback.version!r}, a version that no replica "
            "has; `backstay rollback --undo` forgets it"
            for model, rollback in self._rollbacks.items()
            if model not in splits or splits[model].rolled_back_to is None
        ]
        return idle + [
            f"version {version.name!r} of {split.model!r} has no replica ready, so its requests "
            "go to another"
            for split in self.splits()
            for version in split.versions
            if version.share and not version.ready and any(v.ready for v in split.versions)
        ]

    def _status(self, name: str, split: Split) -> SplitStatus:
        model = self._scheduler.catalog.models.get(name)
        replicas = model.replicas if model else []
        names = [*split.weights, *filter(None, [split.rolled_back_to])]
        versions = []
        for version in dict.fromkeys([*names, *(replica.version for replica in replicas)]):
            own = [replica for replica in replicas if replica.version == version]
            versions.append(
                VersionStatus(
                    name=version,
                    weight=split.weights.get(version or "", 0),
                    share=split.share(version),
                    replicas=len(own),
                    ready=sum(replica.is_in_service for replica in own),
                )
            )
        since_s = self._rollbacks[name].since_s if split.rolled_back_to else None
        return SplitStatus(name, versions, split.earlier, split.rolled_back_to, since_s)
