from backstay.records.advice import Advice, Drain
from tests.support.gateway import code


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
