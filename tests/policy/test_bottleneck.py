import pytest

from backstay.policy.bottleneck import judge, pressure
from backstay.records.bottleneck import Pressure
from backstay.records.engine import Load
from backstay.records.status import ModelDemand
from tests.console.samples import replica_status


def judged(**changes):
    growing = {"queued": 40, "queue_before": (5, 20), "before_s": 5, "longest_wait_s": 3.0}
    fields = {"replicas_ready": 2, "running": 16, "kv_use": 0.3, "hold": "slots", **growing}
    return judge("m", Pressure(**fields | changes))


def test_a_growing_queue_with_high_kv_use_is_memory_bound():
    assert judged(kv_use=0.95).sentence == (
        "m is memory-bound: 16 running, 40 waiting (was 5 about 5 s ago, longest 3.0 s), "
        "KV use 95%; shorten the context, keep KV in FP8, or add a KV tier."
    )


def test_a_growing_queue_with_low_kv_use_is_compute_bound():
    found = judged(kv_use=0.3)
    assert (found.verdict, found.action) == ("compute-bound", "add replicas")


@pytest.mark.parametrize(
    ("changes", "verdict", "words"),
    [
        ({"queued": 0, "hold": None}, "fine", "none waiting, KV use 30%; nothing to do."),
        ({"queued": 0, "hold": None, "kv_use": None}, "fine", "KV use unknown"),
        ({"queued": 0, "hold": None, "kv_use": 0.9}, "fine", "nearly full"),
        ({"queue_before": (200, 90)}, "fine", "draining"),
        ({"queue_before": (200, 10)}, "compute-bound", "add replicas"),
        ({"queue_before": (41, 40)}, "compute-bound", "add replicas"),
        ({"queued": 2, "queue_before": (0, 0), "longest_wait_s": 0.1}, "fine", "brief"),
        ({"queued": 2, "queue_before": (), "longest_wait_s": 5}, "compute-bound", "5.0 s"),
        ({"queued": 0, "engine_waiting": 30, "hold": None}, "compute-bound", "in the engines"),
        ({"queued": 1, "queue_before": (1, 1), "longest_wait_s": 0.1}, "fine", "brief"),
        (
            {"queued": 3, "queue_before": (2, 3), "longest_wait_s": 0.1},
            "compute-bound",
            "3 waiting",
        ),
        ({"kv_use": 0.8}, "memory-bound", "80%"),
        ({"kv_use": None}, "unknown", "memory cannot be told from compute"),
        ({"kv_use": None, "hold": "kv_tokens"}, "memory-bound", "does not fit"),
        ({"hold": "lane_concurrency"}, "limited", "raise its lane's concurrency"),
        ({"hold": "global_concurrency", "kv_use": None}, "limited", "global_concurrency"),
        ({"hold": "global_concurrency", "kv_use": 0.97}, "memory-bound", "FP8"),
        ({"hold": "global_concurrency", "engine_waiting": 9}, "compute-bound", "add replicas"),
        ({"hold": "max_concurrency"}, "compute-bound", "raise max_concurrency"),
        ({"replicas_ready": 0, "queued": 0}, "unknown", "no replica is ready"),
    ],
)
def test_the_verdict_says_what_the_numbers_allow_and_no_more(changes, verdict, words):
    found = judged(**changes)
    assert found.verdict == verdict
    assert words in found.sentence


def test_an_idle_pool_does_not_hide_the_full_one_that_the_queue_waits_for():
    replicas = [replica_status(name, load=Load(1, 0, kv)) for name, kv in (("a", 0.9), ("b", 0))]
    demand = ModelDemand("m", None, 2, ["a", "b"], queued=9, awaited=["a"])
    assert pressure(demand, replicas).kv_use == 0.9
