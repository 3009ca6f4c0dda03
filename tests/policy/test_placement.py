from collections import Counter

import pytest
from msgspec.structs import replace

from backstay.config.schema import Config
from backstay.policy.scheduler import Scheduler
from tests.support.scheduling import ticket

OLD, NEW = {"version": "old"}, {"version": "new"}


def at(path, **more):
    return dict(zip(("region", "zone", "node"), path.split("/"), strict=False), **more)


def fleet(*places, slots=100, **config):
    replicas = [
        {"url": f"http://{name}", "name": name, "max_concurrency": slots, "models": ["m"], **place}
        for name, place in zip("abcdefgh", places, strict=False)
    ]
    made = Scheduler(Config.model_validate({"replicas": replicas, **config}))
    for replica in made.replicas:
        replica.state = "ready"
        made.outages.note(replica, 0, False, 0)
    return made


def weights(old, new):
    return {"m": {"versions": [{"name": "old", "weight": old}, {"name": "new", "weight": new}]}}


def start(made, *caller, now=0, **fields):
    made.submit(own := ticket(*caller, **fields), now)
    return own


def served(made, count, *caller, **fields):
    names = Counter()
    for _ in range(count):
        own = start(made, *caller, **fields)
        names[own.replica.name] += 1
        made.release(own)
    return names


def session_on(made, name):
    return next(s for s in map(str, range(99)) if name in served(made, 1, session=s))


def test_with_no_location_every_zone_carries_its_part():
    assert served(fleet(at("eu/x"), at("eu/y"), at("us/x")), 30) == dict.fromkeys("abc", 10)


def test_each_far_zone_keeps_a_small_share_on_each_of_its_replicas():
    places = map(at, ("eu/x", "eu/x", "eu/y", "eu/y", "us/z"))
    names = served(fleet(*places, location={"zone": "x", "far_share": 0.1}), 1001)
    assert names == pytest.approx({"a": 450, "b": 450, "c": 25, "d": 25, "e": 50}, abs=2)


def test_overflow_goes_to_the_near_region_before_a_far_one_and_waits_for_neither():
    made = fleet(at("us/x"), at("eu/y"), at("eu/x"), slots=2, location=at("eu/x"))
    assert [start(made).replica.name for _ in range(6)] == list("ccbbaa")


def test_a_retry_goes_as_far_as_there_is_room_and_is_never_refused_for_its_domain():
    places = map(at, ("eu/x/1", "eu/x/1", "eu/x/2", "eu/y/3", "us/x/1"))
    made = fleet(*places, slots=1, location=at("eu/x"))
    retries = [start(made, now=5, avoid=(made.replicas[0],)) for _ in range(4)]
    assert [retry.replica.name for retry in retries] == list("edcb")


@pytest.mark.parametrize(("alive_s", "now"), [(5.1, 5.1), (0, 6)])
def test_a_retry_takes_room_in_its_failed_zone_only_once_that_seems_alive(alive_s, now):
    made = fleet(at("eu/x"), at("eu/x"), at("us/y"), slots=1)
    a, b, c = made.replicas
    assert start(made, avoid=(a,)).replica is c
    made.resubmit(retry := ticket(avoid=(a,)), 5)
    assert made.dispatch(5.05) == []
    made.outages.note(b, alive_s, False, now)
    assert (made.dispatch(now), retry.replica) == ([retry], b)


def test_a_hedge_leaves_the_zone_and_keeps_the_version():
    made = fleet(
        at("eu/x", **NEW),
        at("eu/x", **NEW),
        at("eu/y", **NEW),
        at("us/z", **OLD),
        models=weights(0, 1),
    )
    a, b, c, _ = made.replicas
    assert made.start_spare(spare := ticket(avoid=(a,)), 0)
    assert spare.replica is c
    assert not made.start_spare(replace(spare, replica=None, avoid=(a, b, c)), 0)


def test_a_failed_replicas_neighbours_get_nothing_until_they_show_life():
    made = fleet(at("eu/x"), at("eu/x"), at("us/y"))
    a, b, _ = made.replicas
    a.state = "down"
    assert made.outages.note(a, 0, False, 1) == {b}
    assert served(made, 10) == {"c": 10}
    made.outages.note(b, 1.01, False, 1.01)
    assert set(served(made, 10)) == {"b", "c"}


def test_doubt_never_takes_out_more_than_half_but_those_in_doubt_go_last():
    made = fleet(at("eu/x"), at("eu/x"), at("eu/x"), at("us/y"), slots=2)
    made.replicas[0].state = "down"
    made.outages.note(made.replicas[0], 0, False, 1)
    assert [start(made).replica.name for _ in range(4)] == list("ddbc")


@pytest.mark.parametrize(("mute", "lost"), [("ab", ["eu/x"]), ("a", []), ("c", []), ("abc", [])])
def test_unanswered_polls_are_a_loss_only_for_a_whole_domain_among_sound_ones(mute, lost):
    made = fleet(at("eu/x"), at("eu/x"), at("eu/y"))
    for now in (1, 2, 3, 4):
        for replica in made.replicas:
            is_mute = replica.name in mute
            made.outages.note(replica, 0 if is_mute else now, is_mute, now)
        made.outages.review(now)
    assert [domain.name for domain in made.outages.told] == lost


def test_a_session_or_else_a_user_keeps_its_version_and_the_rest_go_by_weight():
    made = fleet(OLD, NEW, models=weights(3, 1))
    assert served(made, 1000) == pytest.approx({"a": 750, "b": 250}, abs=40)
    by_user = [served(made, 5, "t", f"u{n}") for n in range(20)]
    assert {tuple(names) for names in by_user} == {("a",), ("b",)}
    session = session_on(made, "b")
    assert all(served(made, 1, "t", f"u{n}", session=session) == {"b": 1} for n in range(20))


def test_a_request_waits_for_its_version_and_holds_up_no_other():
    made = fleet(OLD, NEW, slots=1, models=weights(1, 1))
    old, new = session_on(made, "a"), session_on(made, "b")
    running, waiting, other = (start(made, session=session) for session in (new, new, old))
    assert made.dispatch(0) == [other]
    made.release(running)
    assert (made.dispatch(0), waiting.replica.name) == ([waiting], "b")


def test_a_standby_serves_only_when_no_other_can_or_for_its_own_resumed_stream():
    made = fleet(OLD, NEW, models=weights(0, 1))
    assert served(made, 20) == {"b": 20}
    assert served(made, 1, accepts=lambda replica: replica.version == "old") == {"a": 1}
    made.replicas[1].state = "down"
    assert served(made, 20) == {"a": 20}


def test_a_rollback_takes_queued_requests_too_but_not_a_resumed_stream():
    made = fleet(OLD, NEW, slots=1, models=weights(0, 1))
    running, waiting = start(made), start(made)
    assert made.dispatch(0) == []
    made.roll_back({"m": "old"})
    assert (made.dispatch(0), waiting.replica.name) == ([waiting], "a")
    made.release(running)
    assert served(made, 1, accepts=lambda replica: replica.version == "new") == {"b": 1}


def queue_up(*priorities, lost):
    made = fleet({}, {}, slots=1)
    running = [start(made), start(made)]
    if lost:
        made.replicas[1].state = "down"
    return made, running, [start(made, f"t{p}", priority=p) for p in priorities]


def test_under_lost_capacity_the_lowest_priority_is_shed_first_and_the_highest_never():
    made, _, (_, normal, low) = queue_up(0, 1, 2, lost=True)
    assert [made.shed(now) for now in (0.5, 1, 60)] == [[], [low], [low, normal]]


@pytest.mark.parametrize(("priorities", "lost"), [((0, 2), False), ((2, 2), True)])
def test_nothing_is_shed_on_a_whole_fleet_or_among_equals(priorities, lost):
    assert queue_up(*priorities, lost=lost)[0].shed(5) == []


def test_a_resumed_stream_is_never_shed():
    made, _, _ = queue_up(0, lost=True)
    made.resubmit(ticket("low", priority=2), 0)
    assert made.shed(60) == []


@pytest.mark.parametrize("lost", [False, True])
def test_waiting_lifts_a_request_only_on_a_whole_fleet(lost):
    made, running, (low,) = queue_up(2, lost=lost)
    made.shed(9)
    high = start(made, "high", priority=0, now=9)
    made.release(running[0])
    assert made.dispatch(9) == [high if lost else low]
