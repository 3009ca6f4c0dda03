from collections import Counter

import pytest

from backstay.config.schema import Version
from backstay.policy.split import Split

KEYS = [f"s{n}" for n in range(4000)]


def split(**weights):
    return Split([Version(name=name, weight=weight) for name, weight in weights.items()])


def picks(made, versions=None):
    return [made.pick(key, versions or made.weights) for key in KEYS]


def test_sessions_are_shared_by_weight():
    counts = Counter(picks(split(a=70, b=20, c=10, d=0)))
    shares = {version: count / len(KEYS) for version, count in counts.items()}
    assert shares == pytest.approx({"a": 0.7, "b": 0.2, "c": 0.1}, abs=0.025)


def test_raising_a_weight_moves_sessions_only_to_that_version():
    before, after = picks(split(a=5, b=1, c=4)), picks(split(a=5, b=3, c=4))
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"b"}


def test_losing_a_version_moves_only_its_own_sessions_and_none_to_a_standby():
    made = split(a=1, b=1, c=1, d=0)
    before, after = picks(made), picks(made, ["a", "c", "d", "unlisted"])
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {"b"}
    assert set(after) == {"a", "c"}


def test_the_hash_is_the_same_in_every_process_and_release():
    assert "".join(picks(split(a=1, b=1))[:16]) == "aaaaabbbabbabaab"


@pytest.mark.parametrize(
    ("weights", "earlier"),
    [((9, 1, 0), "a"), ((0, 1, 0), "a"), ((0, 0, 1), "b"), ((1, 0, 0), None)],
)
def test_the_earlier_version_is_listed_before_the_newest_with_weight(weights, earlier):
    assert split(**dict(zip("abc", weights, strict=True))).earlier == earlier
