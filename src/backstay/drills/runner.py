"""Runs one named drill on a fleet of its own, and judges what callers saw."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from backstay.config.drills import DrillName
from backstay.config.schema import Config
from backstay.drills import failures, floods
from backstay.drills.finding import LAST_ANSWERS_S, Finding, NotApplicable, Unfit, judge
from backstay.drills.layout import Layout
from backstay.drills.stage import Stage, Wiring, staged
from backstay.records.drill import DrillResult

_LOOPBACK = Wiring()


class Drill(NamedTuple):
    play: Callable[[Stage], Awaitable[Finding]]
    fault: str
    protection: str
    takes_load: bool = True


DRILLS: dict[DrillName, Drill] = {
    "pasted-manual": Drill(
        floods.pasted_manual, "A prompt of 120,000 tokens", "limits.max_input_tokens", False
    ),
    "long-prompts": Drill(floods.long_prompts, "A flood of long prompts", "lanes", False),
    "greedy-user": Drill(
        floods.greedy_user, "One user's 20 requests at once", "limits.per_user_concurrency", False
    ),
    "replica-kill": Drill(failures.replica_kill, "A replica dies in mid-answer", "failover.resume"),
    "replica-hang": Drill(
        failures.replica_hang, "A replica stops making tokens", "failover.stall_timeout"
    ),
    "replica-slow": Drill(failures.replica_slow, "A replica runs 25 times slower", "ejection"),
    "wrong-answers": Drill(failures.wrong_answers, "A replica answers wrongly", "canary"),
    "node-loss": Drill(partial(failures.domain_loss, "node"), "A node dies", "another node"),
    "zone-loss": Drill(partial(failures.domain_loss, "zone"), "A zone dies", "another zone"),
    "region-loss": Drill(
        partial(failures.domain_loss, "region"), "A region falls silent", "another region"
    ),
    "overload": Drill(floods.overload, "Five times the load that fits", "the fair queue", False),
    "rolling-upgrade": Drill(failures.rolling_upgrade, "Each replica restarts in turn", "drain"),
}


async def run_drill(
    name: DrillName,
    config: Config,
    *,
    recover_within_s: float | None = None,
    load: float | None = None,
    wiring: Wiring = _LOOPBACK,
) -> DrillResult:
    """`load` is the answers that callers keep running. Raises Problem."""
    drill, own = DRILLS[name], config.drills
    limit_s = recover_within_s or own.each.get(name, own).recover_within
    load = load if drill.takes_load else None
    async with staged(Layout(config, is_shrunk=load is None), wiring, limit_s, load) as stage:
        try:
            finding = await drill.play(stage)
        except NotApplicable as lack:
            return DrillResult(time.time(), name, "simulated", None, summary=str(lack))
        except Unfit as fault:
            finding = Finding("no fault was injected", failures=[str(fault)])
        await stage.callers.finish(LAST_ANSWERS_S)
        return judge(name, "simulated", finding, stage.callers, limit_s)
