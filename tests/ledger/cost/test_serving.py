import random
from decimal import Decimal
from types import SimpleNamespace

import pytest

from backstay.ledger.cost import fleet, work
from backstay.records.cost import PerMillion
from backstay.records.engine import ServedModel
from backstay.records.request import AttemptRecord
from backstay.records.verdict import Verdict
from tests.ledger.cost.samples import HOUR, T0, ask, config, used
from tests.support.ledger import fill

ONE_A_SECOND = config(gpu_hour=3600)


def an_hour_of(ledger, *records):
    fill(ledger, records, from_s=T0, until_s=T0 + HOUR)


def note(ledger, given, at_s, gateway=None):
    with ledger.writing() as connection:
        fleet.note(connection, given, gateway, at_s)


def gateway(name="a1", *, started_s=1.0, **canary):
    replica = SimpleNamespace(
        name=name, models=[ServedModel("m")], canary=SimpleNamespace(**canary)
    )
    return SimpleNamespace(started_s=started_s, replicas=[replica])


def parts(serving):
    return {part: cost for part, cost in serving.parts.items() if cost}


@pytest.mark.parametrize("price", ["2", "7.50"])
def test_an_h100_that_serves_nothing_for_an_hour_costs_its_price_in_idleness(ledger, price):
    an_hour_of(ledger)
    serving = ask(ledger, config(gpu_hour=price)).serving
    assert parts(serving) == {"idle": Decimal(price)}
    assert serving.paid == serving.unassigned == Decimal(price)


def test_an_output_token_costs_five_input_tokens_and_a_cached_one_a_tenth(ledger):
    an_hour_of(ledger, used(T0 + 1800, 1_400_000, 100_000, 1_000_000, duration_s=1800))
    serving = ask(ledger, config(gpu_hour=2)).serving
    (model,) = serving.models
    assert parts(serving) == {"answers": 1, "idle": 1}
    assert model.per_million == PerMillion(1, Decimal("0.1"), 5)
    assert model.per_million_all_in == PerMillion(2, Decimal("0.2"), 10)
    assert "counts as 0.1 and an output token as 5" in serving.method
    other = ask(ledger, config(gpu_hour=2, output_weight=6, cached_weight=0)).serving
    assert other.models[0].per_million == PerMillion(1, 0, 6)


def test_attempts_that_overlap_share_the_time_even_in_different_batches(ledger):
    an_hour_of(ledger, used(T0 + 200, duration_s=100))
    fill(ledger, [used(T0 + 250, duration_s=240, queue_s=40, model="n")])
    serving = ask(ledger, ONE_A_SECOND).serving
    assert parts(serving) == {"answers": 200, "idle": 3400}
    costs = [str(model.answers) for model in serving.models]
    assert costs == ["66.666667", "133.333333"]


def test_retries_hedges_and_failures_each_cost_the_time_that_they_ran(ledger):
    def tried(at_s, *attempts, **changes):
        made = [AttemptRecord(*attempt, 100, 5) for attempt in attempts]
        return used(at_s, duration_s=50, attempts=made, **changes)

    an_hour_of(
        ledger,
        tried(T0 + 100, ("a1", Verdict.BROKEN, 0, 20), ("a2", Verdict.OK, 20, 30)),
        tried(T0 + 200, ("a1", Verdict.OUTRUN, 0, 7), ("a2", Verdict.OK, 5, 45), hedged=True),
        tried(T0 + 300, ("a1", Verdict.FAILED, 0, 50), outcome="bad"),
    )
    serving = ask(ledger, config({}, {"gpu_hour": 7200}, gpu_hour=3600)).serving
    assert parts(serving) == {
        "answers": 150,
        "retries": 20,
        "hedges": 7,
        "failures": 50,
        "idle": 10573,
    }
    assert serving.attempts == {
        "answers": 2,
        "retries": 1,
        "hedges": 1,
        "failures": 1,
        "canaries": 0,
    }


def test_canaries_count_once_however_often_they_are_sampled_and_across_a_restart(ledger):
    an_hour_of(ledger, used(T0 + 100, duration_s=90))
    for sample in (
        gateway(sent=1, alone_s=2.0, shared_s=0.0),
        gateway(sent=2, alone_s=2.0, shared_s=10.0),
        gateway(sent=2, alone_s=2.0, shared_s=10.0),
        gateway(sent=3, alone_s=3.0, shared_s=20.0, started_s=2.0),
    ):
        with ledger.writing() as connection:
            work.add_canaries(connection, sample, T0 + 200)
    serving = ask(ledger, ONE_A_SECOND).serving
    assert parts(serving) == {"answers": 67.5, "canaries": 22.5 + 5, "idle": 3505}
    assert serving.attempts["canaries"] == 5


def test_time_with_no_record_is_paid_for_and_flagged_but_is_not_idle(ledger):
    fill(ledger, [], from_s=T0, until_s=T0 + 1000)
    fill(ledger, [], from_s=T0 + 1600, until_s=T0 + HOUR)
    found = ask(ledger, ONE_A_SECOND)
    assert parts(found.serving) == {"idle": 3000, "unrecorded": 600}
    assert found.incomplete
    assert "from 2026-01-01 00:16:40 to 2026-01-01 00:26:40 (down)" in found.notes[0]
    assert "begins at 2026-01-01 00:00:00" in found.notes[1]
    assert not ask(ledger, ONE_A_SECOND, window={"start": "2026-01-01T00:30"}).incomplete


@pytest.mark.parametrize(
    ("replicas", "paid"),
    [
        ([{"gpus": ["GPU-0c1e"], "node": "x"}, {"gpus": ["GPU-0C1E", "GPU-77aa"]}], 2),
        ([{"gpus": ["0"]}] * 3, 1),
        ([{"gpus": ["0"], "node": "x"}, {"gpus": ["0"], "node": "y"}], 2),
        ([{"gpus": 8}, {"gpus": 2, "gpu_hour": 0}, {"gpus": 0}, {}], 9),
    ],
)
def test_each_gpu_is_paid_for_once(ledger, replicas, paid):
    an_hour_of(ledger)
    assert ask(ledger, config(*replicas, gpu_hour=3)).serving.paid == 3 * paid


def test_a_later_change_of_price_or_fleet_leaves_the_past_alone(ledger):
    an_hour_of(ledger, used(T0 + 100, duration_s=10), used(T0 + 2000, duration_s=10))
    note(ledger, config({"gpus": 1}, {"gpus": 1}, gpu_hour=3600), T0 + 1)
    past = {"until": "2026-01-01T00:30"}
    before = ask(ledger, window=past).serving
    later = config({"gpus": 1}, {"name": "new", "gpus": 4}, gpu_hour=7200)
    note(ledger, later, T0 + 1800)
    note(ledger, later, T0 + 2400)
    assert ask(ledger, window=past).serving == ask(ledger, later, window=past).serving == before
    serving = ask(ledger).serving
    assert {r.replica: r.paid for r in serving.replicas} == {"a1": 5400, "a2": 1800, "new": 14400}
    assert serving.parts["answers"] == 30


def test_time_before_any_price_takes_the_first_one_and_says_so(ledger):
    an_hour_of(ledger)
    note(ledger, config({}), T0)
    unpriced = ask(ledger)
    assert (unpriced.serving.paid, unpriced.serving.parts) == (None, {})
    assert "costs: {gpu_hour" in "".join(unpriced.notes)
    assert ask(ledger, config({"gpus": 2}, gpu_hour=5)).serving.paid == 10
    note(ledger, config({"gpus": 2}, gpu_hour=1), T0 + 900)
    note(ledger, config({"gpus": 2}, gpu_hour=3), T0 + 1800)
    found = ask(ledger)
    assert found.serving.paid == 4
    assert "has the first price" in "".join(found.notes)


def test_a_replica_with_no_price_does_not_make_tokens_look_cheaper(ledger):
    elsewhere = used(T0 + 50, 10**6, attempts=[AttemptRecord("a2", Verdict.OK)])
    an_hour_of(ledger, used(T0 + 50, 10**6, 0), elsewhere)
    found = ask(ledger, config({"gpu_hour": 3600}, {}))
    assert found.serving.models[0].per_million.input == 1
    assert [replica.paid for replica in found.serving.replicas] == [3600, None]
    assert "No GPU price for a2" in "".join(found.notes)
    assert "One GPU is assumed for a1" in "".join(found.notes)


def test_a_standby_counts_towards_the_model_that_it_holds(ledger):
    an_hour_of(ledger, used(T0 + 50))
    given = config({}, {}, gpu_hour=1)
    note(ledger, given, T0)
    assert ask(ledger).serving.unassigned == 1
    note(ledger, given, T0 + 15, gateway("a2"))
    serving = ask(ledger).serving
    assert (serving.models[0].all_in, serving.unassigned) == (2, 0)


@pytest.mark.parametrize("seed", range(5))
def test_under_any_load_busy_time_is_exact_and_the_parts_add_up(ledger, seed):
    draw, busy = random.Random(seed), {"a1": set(), "a2": set()}
    an_hour_of(ledger)
    for _ in range(10):
        records = []
        for _ in range(15):
            began, attempts = draw.randrange(3000), []
            for _ in range(draw.randint(1, 3)):
                name, length = draw.choice(list(busy)), draw.choice([0, 1, 2, 9, 130])
                attempts.append(AttemptRecord(name, draw.choice(list(Verdict)), 0, length, 9, 9))
                busy[name].update(range(began, began + length))
            model = draw.choice("mno")
            records.append(used(T0 + began + 130, duration_s=130, attempts=attempts, model=model))
        fill(ledger, records)
    for replica in ask(ledger, config({}, {}, gpu_hour=3600)).serving.replicas:
        assert replica.parts["idle"] == HOUR - len(busy[replica.replica])
    serving = ask(ledger, config({"gpus": 3}, {}, gpu_hour="2.37")).serving
    assert serving.paid == Decimal("9.48") == sum(serving.parts.values())
    assert serving.paid == sum(model.all_in for model in serving.models) + serving.unassigned
    assert serving.parts["answers"] == sum(model.answers for model in serving.models)
