import random

import pytest

from backstay.records.engine import Description, Load
from backstay.wire.refusal import Refusal
from tests.support.scheduling import scheduler, ticket

LANES = [{"name": "short", "max_input_tokens": 100}, {"name": "long"}]


def submit(into, count=1, **fields):
    tickets = [ticket(**fields) for _ in range(count)]
    for each in tickets:
        into.submit(each, 0)
        into.dispatch(0)
    return tickets


def running(tickets):
    return sum(each.replica is not None for each in tickets)


def finish(on, *tickets):
    for each in tickets:
        on.release(each)
    return on.dispatch(0)


def test_long_requests_leave_a_slot_for_a_short_one():
    fleet = scheduler(4, lanes=LANES)
    assert running(submit(fleet, 9, lane=1)) == 3
    assert running(submit(fleet)) == 1


def test_long_requests_leave_tokens_for_a_short_one_even_as_their_answers_grow():
    fleet = scheduler(9, lanes=LANES, limits={"max_batch_tokens": 1000})
    long = submit(fleet, 9, lane=1, tokens=320)
    assert running(long) == 2
    fleet.grow(long[0], 5000)
    assert running(submit(fleet, 2, tokens=100)) == 1


def test_long_requests_leave_one_of_the_global_limit():
    fleet = scheduler(9, lanes=LANES, limits={"global_concurrency": 3})
    assert (running(submit(fleet, 9, lane=1)), running(submit(fleet, 9))) == (2, 1)


def test_a_replica_with_one_slot_still_serves_long_requests():
    assert running(submit(scheduler(1, lanes=LANES), 2, lane=1)) == 1


def test_a_flood_of_short_requests_does_not_shut_the_long_lane_out():
    fleet = scheduler(4, lanes=LANES)
    short, long = submit(fleet, 50), submit(fleet, 3, lane=1)
    assert finish(fleet, short[0]) == [long[0]]
    assert finish(fleet, short[1]) == [short[4]]


def test_small_requests_pass_a_large_one_only_while_they_cannot_delay_it():
    fleet = scheduler(99, limits={"max_batch_tokens": 1000})
    before, (large,) = submit(fleet, 5, tokens=100), submit(fleet, tokens=800, user="ann")
    after = submit(fleet, 5, tokens=100)
    assert (running([large]), running(after)) == (0, 2)
    assert finish(fleet, after[0]) == [after[2]]
    assert finish(fleet, *before) == [large]


def test_a_large_request_keeps_one_replica_and_leaves_the_others_open():
    fleet = scheduler(99, 99, limits={"max_batch_tokens": 1000})
    first, _ = submit(fleet, 2)
    (large,), after = submit(fleet, tokens=5000), submit(fleet, 10)
    assert {each.replica.name for each in after} == {"b"}
    assert finish(fleet, first) == [large]


def test_a_request_for_several_answers_takes_a_slot_for_each():
    fleet = scheduler(4)
    assert (running(submit(fleet, slots=3)), running(submit(fleet, 3))) == (1, 1)


def test_a_returning_request_goes_before_the_queue():
    fleet = scheduler(1)
    first, *_ = submit(fleet, 5)
    fleet.release(first)
    fleet.resubmit(first, 0)
    assert fleet.dispatch(0) == [first]


def test_a_silent_replica_is_used_only_when_no_other_can_serve():
    fleet = scheduler(1, 1)
    fleet.replicas[0].state = "silent"
    first, second = submit(fleet, 2)
    assert (first.replica.name, second.replica) == ("b", None)
    fleet.replicas[1].state = "down"
    assert fleet.dispatch(0) == [second]


@pytest.mark.parametrize("seed", range(30))
def test_no_limit_is_exceeded_and_nothing_is_left_after_any_sequence(seed):
    rng = random.Random(seed)
    lanes = [
        lane | {"concurrency": rng.randint(1, 8), "queue": rng.randint(0, 9)} for lane in LANES
    ]
    limits = {"global_concurrency": rng.randint(1, 12), "max_batch_tokens": 2000}
    fleet = scheduler(*rng.choices(range(1, 6), k=3), models=("m", "n"), lanes=lanes, limits=limits)
    live = []
    for now in range(600):
        action = rng.random()
        if action < 0.5:
            tokens, priority = rng.choice([5, 90, 500, 1500, 9000]), rng.randrange(3)
            new = ticket(f"t{priority}", rng.choice("xyz"), priority=priority, tokens=tokens)
            new.lane, new.route, new.slots = (
                int(tokens > 100),
                (rng.choice("mn"), 0),
                rng.choice([1, 1, 3]),
            )
            try:
                shed = fleet.submit(new, now)
                live = [each for each in (*live, new) if each is not shed]
            except Refusal as refusal:
                assert refusal.code in ("queue_full", "unavailable", "invalid_request")
        elif action < 0.55:
            rng.choice(fleet.replicas).state = rng.choice(["ready", "ready", "silent", "down"])
        elif live and action < 0.65:
            fleet.grow(rng.choice(live), rng.randrange(300))
        elif live and action < 0.7 and (moved := rng.choice(live)).replica:
            fleet.release(moved)
            fleet.resubmit(moved, now)
        elif live:
            fleet.release(live.pop(rng.randrange(len(live))), rng.randrange(300))
        fleet.dispatch(now)

        assert (fleet.running, fleet.waiting) == (running(live), len(live) - running(live))
        assert fleet.running <= limits["global_concurrency"]
        for lane in fleet.lanes:
            assert lane.running <= lane.concurrency.value
            assert lane.queue.size <= lane.queue_limit
        for replica in fleet.replicas:
            held = [each for each in live if each.replica is replica]
            assert replica.tokens == sum(each.tokens for each in held)
            assert replica.slots <= replica.capacity.slots or len(held) == 1

    for replica in fleet.replicas:
        replica.state = "ready"
    while live:  # nothing starves: whatever waits gets to run
        fleet.dispatch(600)
        live.remove(done := next(each for each in live if each.replica))
        fleet.release(done)
    for replica in fleet.replicas:
        assert replica.slots == replica.tokens == replica.long_slots == replica.long_tokens == 0
        assert replica.reservations == []
    for lane in fleet.lanes:
        assert (lane.running, lane.waiting, lane.queue.size, lane.reservations) == (0, 0, 0, {})


def turns_until_it_starts(fleet, waiting, **steady):
    """Sixteen callers keep asking, and the oldest running request finishes at each turn."""
    others = submit(fleet, 16, **steady)
    fleet.submit(waiting, 0)
    for turn in range(500):
        fleet.dispatch(0)
        if waiting.replica:
            return turn
        others.remove(oldest := next(each for each in others if each.replica))
        finish(fleet, oldest)
        others += submit(fleet, **steady)
    return None


def test_steady_short_traffic_does_not_starve_a_long_request():
    lanes = [{"name": "short", "max_input_tokens": 2048}, {"name": "long"}]
    fleet = scheduler(99, lanes=lanes, limits={"max_batch_tokens": 16384})
    assert turns_until_it_starts(fleet, ticket(lane=1, tokens=8000), tokens=1500) in range(1, 20)


def test_steady_traffic_for_one_model_does_not_starve_a_large_request_for_another():
    fleet = scheduler(99, models=("m", "n"), limits={"max_batch_tokens": 16384})
    large = ticket(user="ann", model="n", tokens=12_000)
    assert turns_until_it_starts(fleet, large, tokens=1500) in range(1, 20)


def test_a_reservation_moves_when_its_replica_is_lost():
    fleet = scheduler(99, 99, limits={"max_batch_tokens": 1000})
    _, second = submit(fleet, 2)
    (large,) = submit(fleet, tokens=5000)
    fleet.replicas[0].state = "down"
    fleet.dispatch(0)
    assert running(submit(fleet, 3)) == 0
    assert finish(fleet, second)[0] is large


def test_a_long_request_cannot_ask_for_every_slot_of_a_shared_replica():
    fleet = scheduler(8, lanes=LANES)
    with pytest.raises(Refusal, match="at most 7 answers"):
        submit(fleet, lane=1, slots=8)
    assert running(submit(fleet, lane=1, slots=7) + submit(fleet)) == 2


def test_the_short_lanes_room_never_overruns_the_engines_own_memory():
    fleet = scheduler(4, lanes=LANES)
    fleet.replicas[0].capacity.describe(Description((), kv_tokens=1000))
    fleet.replicas[0].capacity.observe(Load(), 0, 0, 0)
    assert (running(submit(fleet, lane=1, tokens=950)), running(submit(fleet, tokens=90))) == (1, 0)


def test_waiting_requests_outlast_a_brief_outage():
    fleet = scheduler(1)
    _, waiting = submit(fleet, 2)
    fleet.replicas[0].state = "down"
    assert [fleet.stranded(now) for now in (0, 2.9, 3)] == [[], [], [waiting]]
