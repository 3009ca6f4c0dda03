from collections import Counter

from backstay.policy.fair_queue import FairQueue
from tests.support.scheduling import ticket


def queue_of(*tickets):
    queue = FairQueue(ageing_s=3)
    for each in tickets:
        queue.push(each, 0)
    return queue


def serve(queue, count, now=0):
    served = []
    for _ in range(count):
        served.append(queue.head((), now))
        queue.serve(served[-1])
    return served


def test_tenants_get_equal_tokens_and_not_equal_requests():
    queue = queue_of(*(ticket(t, tokens=n) for t, n in [("big", 1000), ("small", 100)] * 200))
    assert Counter(each.caller[0] for each in serve(queue, 110)) == {"big": 10, "small": 100}


def test_naming_more_users_or_models_never_raises_a_tenants_share():
    crowd = [ticket("crowd", f"user-{n}", model=f"m{n % 7}") for n in range(100)]
    queue = queue_of(*crowd, *(ticket("one") for _ in range(100)))
    assert Counter(each.caller[0] for each in serve(queue, 60)) == {"crowd": 30, "one": 30}


def test_requests_with_no_user_share_one_place_in_their_tenant():
    queue = queue_of(*(ticket(user=user) for user in ["", "", "", "ann"] * 20))
    assert Counter(each.caller[1] for each in serve(queue, 20)) == {"": 10, "ann": 10}


def test_output_tokens_count_against_a_share():
    queue = queue_of(*(ticket(user=user) for user in ["wordy", "brief"] * 20))
    queue.charge(serve(queue, 1)[0], 100)
    assert {each.caller[1] for each in serve(queue, 10)} == {"brief"}


def test_a_newcomer_goes_next_but_has_saved_nothing_up():
    queue = queue_of(*(ticket(user="old") for _ in range(100)))
    serve(queue, 50)
    for _ in range(10):
        queue.push(ticket(user="new"), 1)
    users = [each.caller[1] for each in serve(queue, 10)]
    assert (users[0], users.count("new")) == ("new", 5)


def test_priority_comes_first_until_waiting_makes_up_for_it():
    low = ticket("low", priority=2)
    queue = queue_of(low, *(ticket("high", priority=0) for _ in range(99)))
    assert low not in serve(queue, 20, now=5.9)
    assert serve(queue, 1, now=6) == [low]


def test_a_route_with_no_room_does_not_hold_up_another():
    other = ticket(model="other")
    assert queue_of(ticket(), other).head({("m", 0)}, 0) is other


def test_the_newest_of_the_lowest_priority_is_shed_and_never_for_a_lower_one():
    lows = [ticket("low", priority=2) for _ in range(2)]
    queue = queue_of(*lows, *(ticket("normal") for _ in range(9)))
    assert queue.victim(ticket("high", priority=0)) is lows[1]
    assert queue_of(*(ticket("normal") for _ in range(9))).victim(ticket("low", priority=2)) is None


def test_a_flood_gives_up_a_place_to_others_but_not_to_itself():
    flood = [ticket(user="greedy") for _ in range(5)]
    queue = queue_of(*flood)
    assert queue.victim(ticket(user="polite")) is queue.victim(ticket("other")) is flood[-1]
    assert queue.victim(ticket(user="greedy")) is None


def test_passing_users_leave_a_bounded_trace():
    queue = queue_of(ticket("stays", priority=2))
    for number in range(20_000):
        queue.push(ticket(user=str(number)), 0)
        serve(queue, 1)
    assert len(queue._shares["t"].users) < 5000


def test_a_returning_user_is_not_starved_by_a_stream_of_new_names():
    again = ticket(user="ann")
    queue = queue_of(ticket(user="ann"), again, *(ticket(user=f"early-{n}") for n in range(6)))
    served = []
    for number in range(20):
        queue.push(ticket(user=str(number)), 0)
        served += serve(queue, 1)
    assert again in served
