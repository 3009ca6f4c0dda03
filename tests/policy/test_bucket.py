from backstay.policy.bucket import Bucket


def admitted(bucket, arrivals):
    answers = []
    for now in arrivals:
        answers.append(bucket.wait_s(1, now) == 0)
        if answers[-1]:
            bucket.spend(1, now)
    return answers


def test_a_full_bucket_gives_its_burst_and_then_its_rate():
    answers = admitted(Bucket(2, 1, now=0), [0, 0, 0, 0.5, 1, 1.5, 2])
    assert answers == [True, True, False, False, True, False, True]


def test_an_empty_bucket_refills_before_it_spends():
    bucket = Bucket(3, 2, now=4)
    bucket.spend(3, 4)
    assert admitted(bucket, [4.25, 4.5, 5]) == [False, True, True]


def test_rounding_never_refuses_a_caller_who_keeps_to_the_rate():
    assert all(admitted(Bucket(1, 10, now=0), [n * 0.1 for n in range(1000)]))


def test_an_idle_spell_saves_no_more_than_the_capacity():
    assert admitted(Bucket(2, 1, now=0), [99, 99, 99]) == [True, True, False]


def test_more_than_the_capacity_needs_a_full_bucket_and_leaves_a_debt():
    bucket = Bucket(10, 1, now=0)
    assert bucket.wait_s(25, 0) == 0
    bucket.spend(25, 0)
    assert bucket.wait_s(1, 0) == 16
