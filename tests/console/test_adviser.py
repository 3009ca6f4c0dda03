import asyncio

import pytest

from backstay.console.adviser import Adviser, served_only_by
from backstay.records.problem import Problem
from backstay.records.status import LaneStatus
from backstay.storage.state import StateFolder
from tests.console.samples import gateway_status, replica_status
from tests.support.gateway import until

PAIR = gateway_status(replicas=[replica_status("a"), replica_status("b")])


@pytest.mark.parametrize(
    "other",
    [{"state": "down"}, {"breaker": "open"}, {"exclusions": {"stall": "x"}}, {"models": []}],
)
def test_a_peer_that_cannot_serve_the_model_does_not_stand_in(other):
    assert not served_only_by(PAIR.replicas[0], PAIR)
    gateway = gateway_status(replicas=[replica_status("a"), replica_status("b", **other)])
    assert served_only_by(gateway.replicas[0], gateway)


def test_the_last_replica_of_a_lanes_pool_is_a_last_replica():
    replicas = [replica_status("a", pool="big"), replica_status("b")]
    lanes = [LaneStatus("long", None, 0, None, 0, 1, pools=["big"])]
    assert "'long'" in served_only_by(replicas[0], gateway_status(replicas=replicas, lanes=lanes))


async def test_a_drain_that_the_gateway_missed_is_stored_and_sent_again(tmp_path):
    answers, sent = iter([PAIR, None, PAIR]), []

    async def call(advice):
        sent.append(advice)
        return next(answers)

    adviser = Adviser(StateFolder(tmp_path), call)
    resending = asyncio.create_task(adviser.run())
    assert (await adviser.drain("a", move=False, force=False)).status == 503
    await until(lambda: len(sent) == 3)
    resending.cancel()
    assert sent[2] == StateFolder(tmp_path).advice()
    assert list(sent[2].drains) == ["a"]


async def test_a_drain_that_cannot_be_stored_is_not_made(tmp_path):
    async def call(advice):
        assert not advice.drains
        return PAIR

    adviser = Adviser(StateFolder(tmp_path / "absent"), call)
    assert "nothing changed" in (await adviser.drain("a", move=False, force=False)).message


@pytest.mark.parametrize(("stored", "said"), [("{", "damaged"), ('{"format":2}', "format 2")])
def test_drains_that_cannot_be_read_are_not_taken_for_none(tmp_path, stored, said):
    (tmp_path / "drains.json").write_text(stored)
    with pytest.raises(Problem, match=said):
        StateFolder(tmp_path).advice()


def test_drains_stored_before_there_were_rollbacks_are_read(tmp_path):
    stored = '{"format":1,"advice":{"number":3,"drains":{"a":{"since_s":1,"move":false}}}}'
    (tmp_path / "drains.json").write_text(stored)
    advice = StateFolder(tmp_path).advice()
    assert (list(advice.drains), advice.rollbacks) == (["a"], {})


@pytest.mark.parametrize(
    ("model", "version", "said"),
    [("x", None, "no model is named 'x'"), (None, None, "no earlier"), ("m", "9", "version '9'")],
)
async def test_a_rollback_with_nowhere_to_go_is_refused_and_not_stored(
    tmp_path, model, version, said
):
    async def call(advice):
        return PAIR

    assert said in (await Adviser(StateFolder(tmp_path), call).roll_back(model, version)).message
    assert not StateFolder(tmp_path).advice().number
