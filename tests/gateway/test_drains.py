import pytest

from backstay.records.advice import Advice, Drain
from tests.support import judge
from tests.support.gateway import CHAT, code
from tests.support.virtual import run


def exclusions(gateway):
    return [list(replica.exclusions) for replica in gateway.status().replicas]


async def test_a_drained_replica_finishes_its_request_and_gets_no_other(lab):
    a, b = await lab.scripted(), await lab.scripted(lambda e: e.reply())
    gateway = await lab.gateway(a, b)
    running = gateway.chat()
    exchange = await a.next()
    gateway.gateway.advise(Advice(1, {"a": Drain(0)}))
    for _ in range(4):
        assert (await gateway.chat()).headers["x-backstay-replica"] == "b"
    exchange.reply()
    assert (await running).headers["x-backstay-replica"] == "a"


async def test_a_drain_that_moves_takes_a_running_request_elsewhere(lab):
    a, b = await lab.scripted(), await lab.scripted(lambda e: e.reply())
    gateway = await lab.gateway(a, b)
    running = gateway.chat()
    await a.next()
    gateway.gateway.advise(Advice(1, {"a": Drain(0, move=True)}))
    assert (await running).status_code == 200
    assert gateway.verdicts() == [("a", "moved"), ("b", "ok")]


async def test_only_newer_advice_is_taken_and_it_replaces_all_the_old(lab):
    gateway = await lab.gateway(await lab.sim(), await lab.sim())
    gateway.gateway.advise(Advice(2, {"a": Drain(0), "b": Drain(0)}))
    gateway.gateway.advise(Advice(1, {}))
    assert code(await gateway.chat()) == (503, "unavailable")
    gateway.gateway.advise(Advice(3, {"b": Drain(0), "gone": Drain(0)}))
    assert exclusions(gateway) == [[], ["drain"]]
    assert "'gone' is drained but not in the config" in gateway.status().warnings[0]


@pytest.mark.parametrize(
    ("kind", "other", "resume", "verdicts"),
    [
        ("text", {}, True, ["moved", "ok"]),
        ("text", {"version": "2"}, True, ["ok"]),
        ("text", {}, False, ["ok"]),
        ("JSON", {}, True, ["ok"]),
    ],
)
def test_a_drain_moves_only_a_stream_that_will_survive_it(kind, other, resume, verdicts):
    async def scenario(lab):
        a, b = await lab.sim(), await lab.sim()
        gateway = await lab.gateway(a, {"url": b.url, **other}, failover={"resume": resume})
        reply = gateway.post(CHAT, body := judge.request(kind))
        await lab.until(lambda: a.stats().generated_tokens > 5)
        gateway.gateway.advise(Advice(1, {"a": Drain(0, move=True)}))
        assert judge.is_whole(kind, body, judge.hear((await reply).text), a.settings)
        assert [verdict for _, verdict in gateway.verdicts()] == verdicts

    run(scenario)
