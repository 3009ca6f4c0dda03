import pytest

from backstay.policy.scaling import desired_replicas
from backstay.records.status import ModelDemand
from tests.console.samples import replica_status

REPLICAS = [replica_status(name, max_concurrency=10, max_batch_tokens=1000) for name in "ab"]


@pytest.mark.parametrize(
    ("slots", "tokens", "desired"), [(0, 0, 1), (8, 0, 1), (9, 0, 2), (24, 0, 3), (2, 4000, 5)]
)
def test_the_scarcer_of_slots_and_tokens_decides(slots, tokens, desired):
    demand = ModelDemand("m", None, 2, ["a", "b"], wanted_slots=slots, wanted_tokens=tokens)
    assert desired_replicas([demand], REPLICAS, 0.8) == {"m": desired}


def test_an_adapter_counts_for_its_base():
    base = ModelDemand("m", None, 2, ["a", "b"], wanted_slots=10)
    adapter = ModelDemand("tuned", "m", 1, ["a"], wanted_slots=20)
    assert desired_replicas([base, adapter], REPLICAS, 1) == {"m": 3}


def test_an_outage_is_no_reason_to_shrink():
    assert desired_replicas([ModelDemand("m", None, 2, [])], REPLICAS, 0.8) == {"m": 2}
