import pytest
from pydantic import ValidationError

from backstay.config.provisioned import Provisioned
from backstay.config.schema import Config
from backstay.policy.promise import Promise
from backstay.wire.refusal import Refusal
from tests.support.scheduling import scheduler, ticket

PER_SLOT = 16  # tokens a second that a slot is counted on for, until a pace is measured


def promising(*slots, promised=None, **config):
    """`promised` is in slots, by tenant."""
    config["tenants"] = {
        name: {"keys": [name], "provisioned": {"tokens_per_second": wanted * PER_SLOT}}
        for name, wanted in (promised or {"acme": 2}).items()
    }
    made = scheduler(*slots, **config)
    made.promise(Config.model_validate({"replicas": [{"url": "http://a"}], **config}), 0)
    return made


def send(made, count, tenant="flood", now=1, **fields):
    tickets = [ticket(tenant, **fields) for _ in range(count)]
    for one in tickets:
        made.submit(one, now)
        made.dispatch(now)
    return tickets


def running(tickets):
    return sum(one.replica is not None for one in tickets)


def test_others_of_any_priority_leave_the_kept_slots():
    made = promising(8)
    assert running(send(made, 20, priority=0)) == 6
    own = send(made, 3, "acme", priority=2)
    assert [one.is_provisioned for one in own] == [True, True, False]
    assert running(own) == 2
    made.release(own[0])
    assert made.dispatch(2) == [own[2]]


def test_beyond_its_promise_a_tenant_takes_fair_turns():
    made = promising(8)
    first = send(made, 6, "early")
    own, others = send(made, 20, "acme"), send(made, 20)
    for one in first:
        made.release(one)
        made.dispatch(2)
    assert (running(own), running(others)) == (2 + 3, 3)


def test_its_own_places_in_a_full_queue_are_neither_refused_nor_taken_nor_shed():
    made = promising(8, 8, lanes=[{"name": "only", "queue": 2}])
    made.replicas[1].state = "down"
    made.kept.plan()
    send(made, 8, priority=0)
    own = send(made, 2 + 8, "acme", priority=2)
    for tenant, priority in (("acme", 2), ("flood", 0)):
        with pytest.raises(Refusal, match="already has"):
            send(made, 1, tenant, priority=priority)
    assert made.lanes[0].queue.of("acme") == own[2:]
    assert made.shed(9) == []


def test_neither_a_hedge_nor_a_move_takes_kept_room():
    made = promising(8)
    flood = send(made, 6)
    assert not made.start_spare(ticket("flood"), 1)
    assert not made.start_spare(ticket("acme"), 1)
    assert made.kept.open_to(made.replicas, flood[0]) == []
    assert made.kept.open_to(made.replicas, send(made, 1, "acme")[0]) == made.replicas


def test_tokens_are_kept_too_even_after_answers_have_grown():
    made = promising(8, limits={"max_batch_tokens": 800})
    flood = send(made, 5, tokens=200)
    assert running(flood) == 3
    made.grow(flood[0], 500)
    assert running(send(made, 2, "acme", tokens=100)) == 2


def test_a_request_too_large_for_what_is_left_still_runs():
    made = promising(8, limits={"max_batch_tokens": 800})
    small, large = send(made, 1), send(made, 1, tokens=700)
    later = send(made, 1, tokens=200)
    made.release(small[0])
    assert made.dispatch(2) == large
    assert not running(later)


def test_long_requests_leave_the_short_lane_its_slot_beside_kept_room():
    made = promising(8, lanes=[{"name": "short", "max_input_tokens": 50}, {"name": "long"}])
    assert running(send(made, 9, lane=1)) == 5
    assert running(send(made, 2, "acme", lane=1)) == 2
    assert running(send(made, 1, "brief")) == 1


@pytest.mark.parametrize(
    ("slots", "promised", "granted", "left"),
    [
        ((10,), {"acme": 100}, [8], 2),
        ((10,), {"acme": 300, "bolt": 100}, [6, 2], 2),
        ((1,), {"acme": 5}, [0], 1),
        ((1, 1, 1), {"acme": 5}, [2], 1),
    ],
)
def test_promises_too_large_are_cut_in_proportion(slots, promised, granted, left):
    made = promising(*slots, promised=promised)
    assert [promise.granted for promise in made.kept.promises.values()] == granted
    assert made.kept.short == promised.keys()
    assert running(send(made, 20)) == left


@pytest.mark.parametrize("lost", range(3))
def test_the_room_is_whole_after_any_one_replica_is_lost(lost):
    made = promising(8, 8, 8, promised={"acme": 5})
    send(made, 30)
    made.replicas[lost].state = "down"
    made.kept.plan()
    assert running(send(made, 5, "acme")) == 5


def test_a_slower_pace_is_believed_soon_and_a_quicker_one_slowly():
    promise = Promise("acme", 0)
    promise.change(100, 0)
    wanted = []
    for now, pace in ((1, 50), (11, 12), (21, 50), (2000, 50)):
        promise.measure(pace, now)
        wanted.append(promise.wanted)
    assert wanted == [3, 10, 9, 3]


def test_a_tenant_whose_prompts_take_half_its_time_gets_twice_the_room():
    promise = Promise("acme", 0)
    promise.change(200, 0)
    promise.measure(50, 0)
    assert promise.wanted == 5
    promise.note_answer(25_000, 1000)
    assert promise.wanted == 10


@pytest.mark.parametrize("rate", [0, -1, True, "fast", float("inf"), float("nan"), 1e300])
def test_a_rate_must_be_a_sensible_number(rate):
    with pytest.raises(ValidationError):
        Provisioned(tokens_per_second=rate)


def test_requests_that_need_a_whole_replica_take_kept_room_one_at_a_time():
    made = promising(8, 8, 8, promised={"acme": 4})
    assert running(send(made, 5, slots=8)) == 1
    assert running(send(made, 4, "acme")) == 4
