"""What a seed draws: a fleet, a config, a load and a schedule of troubles."""

import copy
import random
from dataclasses import dataclass, field

from backstay.sim.faults import OPTIONS
from backstay.sim.settings import ENGINES
from tests.support import judge

POISON = "hemlock"
SHORT_LANE_TOKENS = 400
MOST_INPUT_TOKENS = 1500
# Well clear of the two limits above, so that a prompt's lane is not in doubt.
WORDS = {"short": 3, "long": 700, "too long": 2500}
FAULTS = tuple(name for name in OPTIONS if name != "none")
OUTAGES = ("kill", "stop", "freeze", "black hole")
OPERATIONS = ("drain", "drain and move", "remove", "change limits")


@dataclass
class Ask:
    at_s: float
    kind: str = "text"
    size: str = "short"
    tenant: str = "free"
    user: str = ""
    fields: dict = field(default_factory=lambda: {"stream": True})
    is_poison: bool = False
    leaves_s: float | None = None  # since sending, as is the next
    pauses_s: float | None = None
    pause_s: float = 0
    read_bytes: int | None = None
    number: int = 0  # given as it is sent, and written in its prompt

    def body(self):
        text = f"#{self.number}#{f' {POISON}' * self.is_poison}{' tide' * WORDS[self.size]}"
        return judge.request(self.kind, text, **self.fields)


@dataclass
class Trouble:
    at_s: float
    for_s: float
    name: str
    replicas: list[str]
    options: dict = field(default_factory=dict)
    ends_in_restart: bool = False


@dataclass
class Plan:
    engines: dict[str, dict]  # SimSettings, by replica
    config: dict  # its replicas have no URL yet
    network: dict
    asks: list[Ask]
    troubles: list[Trouble]
    warm_ups: int  # requests of one token each, before all that


def draw(seed):
    rng = random.Random(seed)
    names = "abcdef"[: rng.randint(2, 6)]
    span_s = rng.choice((2, 6, 15))
    engines, config = _engines(rng, names), _config(rng, names)
    # Hedging and ejection act only on a fleet that they have watched at work.
    is_busy = rng.random() < 0.2
    troubles = [_trouble(rng, config, span_s) for _ in range(rng.randint(1, 8))]
    if is_busy:
        troubles += [_slowdown(rng, names, span_s) for _ in range(2)]
    has_poison = any(trouble.name == "crash" for trouble in troubles)
    # Half of the load comes just before a trouble, so that it is struck in mid-answer.
    moments = [
        max(0, rng.choice(troubles).at_s - rng.random() / 2)
        if rng.random() < 0.5
        else rng.uniform(0, span_s * 1.3)
        for _ in range(rng.randint(8, 35) + 30 * is_busy)
    ]
    network = {
        "latency_s": rng.choice((0.0001, 0.001, 0.004)),
        "split_rate": rng.choice((0, 0, 0.1, 0.5)),
        "window_bytes": rng.choice((512, 2**16)),
    }
    asks = [_ask(rng, at_s, has_poison) for at_s in sorted(moments)]
    if is_busy:
        engines = {name: own | {"token_gap_s": 0.1} for name, own in engines.items()}
    if config["canary"]["enabled"]:
        # One that is wrong as it rejoins has a wrong first baseline, which only peers could tell.
        wrong = {name for t in troubles if t.name == "wrong" for name in t.replicas}
        troubles = [t for t in troubles if t.name != "remove" or wrong.isdisjoint(t.replicas)]
    troubles.sort(key=lambda trouble: trouble.at_s)
    return Plan(engines, config, network, asks, troubles, warm_ups=60 * is_busy)


def _maybe(rng, chance, *values):
    return rng.choice(values) if rng.random() < chance else None


def _engines(rng, names):
    dialects = rng.sample(ENGINES, rng.randint(1, 3))
    shared = {
        "token_gap_s": rng.choice((0.02, 0.05, 0.2)),
        "answer_tokens": rng.choice((8, 16)),
        "reasoning_tokens": 5,
    }
    return {
        name: shared
        | {
            "engine": rng.choice(dialects),
            "slots": rng.choice((2, 4, 16)),
            "max_waiting": _maybe(rng, 0.1, 2),
            "load_s": rng.choice((0, 0, 1.5)),
            "idle_timeout_s": rng.choice((5, 5, 5, 1)),
        }
        for name in names
    }


def _config(rng, names):
    versions, zones = rng.choice((["1"], ["1"], ["1", "2"])), rng.choice(([None], "xy", "xyz"))
    replicas = [
        {"name": name, "version": rng.choice(versions), "zone": rng.choice(zones)} for name in names
    ]
    lanes = [{"name": "long"}]
    if rng.random() < 0.5:
        lanes.insert(0, {"name": "short", "max_input_tokens": SHORT_LANE_TOKENS})
        if len(names) > 3 and rng.random() < 0.4:
            lanes[1]["pool"] = replicas[0]["pool"] = replicas[1]["pool"] = "big"
    tenants = {
        name: {
            "keys": [key_of(name)],
            "priority": rng.choice(("high", "normal", "low")),
            "hold": rng.choice(("tool_calls", "tool_calls", "unsafe", "nothing")),
            "rate": _maybe(rng, 0.2, {"per_second": 2, "burst": 4}),
            "tokens_per_minute": _maybe(rng, 0.1, 3000),
        }
        for name in ("red", "blue")
    }
    config = {
        "replicas": replicas,
        "lanes": lanes,
        "tenants": tenants | {"free": {"keys": [key_of("free")]}},
        "limits": {
            "max_input_tokens": MOST_INPUT_TOKENS,
            "max_output_tokens": _maybe(rng, 0.15, 12, 100),
            "request_timeout": _maybe(rng, 0.12, 5) or 90,
            "slow_reader_timeout": rng.choice((4, 60)),
        },
        "retry": {"attempts": rng.choice((3, 10)), "min_per_second": 100},
        "breaker": {"threshold": rng.choice((1, 2, 5)), "cooldown": rng.choice((1, 5))},
        "failover": {"stall_timeout": rng.choice((3, 10))},
        "canary": {"enabled": rng.random() < 0.3, "interval": 4},
        "hedging": {"enabled": rng.random() < 0.8, "budget": rng.choice((0.05, 0.5, 1))},
        "ejection": {"wait": rng.choice((2, 10))},
    }
    config["location"] = {"zone": _maybe(rng, 0.3, replicas[0]["zone"])}
    return with_new_limits(config, rng)


def with_new_limits(config, rng):
    config = copy.deepcopy(config)
    config["limits"]["global_concurrency"] = _maybe(rng, 0.3, 2, 4, 8)
    config["limits"]["per_user_concurrency"] = _maybe(rng, 0.12, 1, 3)
    for replica in config["replicas"]:
        replica["max_concurrency"] = _maybe(rng, 0.5, 1, 2, 4)
        replica["max_batch_tokens"] = _maybe(rng, 0.2, 2000)
    for lane in config["lanes"]:
        lane["concurrency"] = _maybe(rng, 0.3, 1, 3, 6)
        lane["queue"] = _maybe(rng, 0.15, 2) or 256
    for name in ("red", "blue"):
        config["tenants"][name]["concurrency"] = _maybe(rng, 0.3, 2, 5)
    return config


def key_of(tenant):
    return f"the-key-of-tenant-{tenant}"


def _ask(rng, at_s, has_poison):
    fields = {"stream": rng.random() < 0.75, "temperature": rng.choice((0, 1))}
    if fields["stream"] and rng.random() < 0.3:
        fields["stream_options"] = {"include_usage": True}
    if rng.random() < 0.2:
        fields["max_tokens"] = rng.randint(1, 20)
    return Ask(
        at_s,
        kind=rng.choice(("text", *judge.KINDS)),
        size=rng.choices(list(WORDS), (85, 13, 2))[0],
        tenant=rng.choice(("red", "blue", "free")),
        user=rng.choice(("", "u", "v")),
        fields=fields,
        is_poison=has_poison and rng.random() < 0.1,
        leaves_s=_maybe(rng, 0.1, rng.expovariate(2), rng.uniform(0, 10)),
        pauses_s=_maybe(rng, 0.1, rng.random() / 2),
        pause_s=rng.choice((0.5, 2, 12)),
        read_bytes=_maybe(rng, 0.05, 40),
    )


def _slowdown(rng, names, span_s):
    name, options = rng.choice(
        [("slow", {"factor": rng.choice((5, 9))}), ("slow_first_token", {"delay_s": 2})]
    )
    return Trouble(
        rng.uniform(0, span_s / 3), rng.uniform(5, 20), name, [rng.choice(names)], options
    )


def _trouble(rng, config, span_s):
    name = rng.choice((*FAULTS, *OUTAGES * 2, *OPERATIONS, "kill", "reset"))
    replicas = config["replicas"]
    struck = [rng.choice(replicas)]
    if name == "crash" or rng.random() < 0.03:
        struck = rng.sample(replicas, rng.randint(2, len(replicas)))
    elif struck[0]["zone"] and rng.random() < 0.25:
        struck = [replica for replica in replicas if replica["zone"] == struck[0]["zone"]]
    values = {
        "status": rng.choice((500, 500, 502, 503, 429, 404)),
        "rate": rng.choice((1, 1, 0.5)),
        "count": _maybe(rng, 0.2, 1, 3),
        "after_tokens": rng.randint(0, 14),
        "done": rng.random() < 0.5,
        "factor": rng.choice((3, 10, 50)),
        "delay_s": rng.choice((0.5, 4, 18)),
        "match": POISON,
    }
    return Trouble(
        at_s=rng.uniform(0, span_s),
        for_s=rng.choice((0.05, 1, 4, 4, 12, 25)) * rng.uniform(0.5, 1),
        name=name,
        replicas=[replica["name"] for replica in struck],
        options={option: values[option] for option in OPTIONS.get(name, ())},
        ends_in_restart=rng.random() < 0.2,
    )
