import pytest

from backstay.config import schema
from backstay.policy import tenant as module
from backstay.wire.refusal import Refusal


def tenant(limits=None, **own):
    config = schema.Tenant.model_validate({"keys": ["k"], **own})
    return module.Tenant("t", config, schema.Limits.model_validate(limits or {}), 0)


def ask(of, user="", session="", tokens=1, now=0):
    observed = []
    try:
        of.admit(user, session, tokens, observed, now)
    except Refusal as refusal:
        return refusal.code
    return observed


def test_a_request_with_no_user_has_no_per_user_limit():
    limited = tenant({"per_user_concurrency": 1, "per_user_rate": {"per_second": 1}})
    assert [ask(limited) for _ in range(5)] == [[]] * 5
    assert [ask(limited, "ann"), ask(limited, "ann")] == [[], "user_concurrency"]
    limited.release("ann")
    assert [ask(limited, "ann"), ask(limited, "ann", now=1)] == ["rate_limited", []]


def test_a_tenants_concurrency_covers_all_its_users():
    limited = tenant(concurrency=2)
    assert [ask(limited, user) for user in "abc"] == [[], [], "tenant_concurrency"]


def test_the_token_quota_refills_over_a_minute_and_says_how_long_to_wait():
    limited = tenant(tokens_per_minute=600)
    assert ask(limited, tokens=500) == []
    with pytest.raises(Refusal, match="has 100 left and needs 300") as caught:
        limited.admit("", "", 300, [], 0)
    assert caught.value.retry_after_s == 20
    assert ask(limited, tokens=300, now=20) == []


def test_an_observing_bucket_notes_exactly_what_an_enforcing_one_refuses():
    rate = {"per_second": 1, "burst": 2}
    enforcing, observing = tenant(rate=rate), tenant(rate=rate, observe=["rate"])
    for now in (0, 0, 0, 0.5, 1, 1.5, 2):
        assert bool(ask(enforcing, now=now)) == (ask(observing, now=now) == ["tenant.rate"])


def test_sessions_are_remembered_up_to_a_bound(monkeypatch):
    monkeypatch.setattr(module, "MOST_REMEMBERED", 2)
    limited = tenant({"per_session_turns": 1})
    answers = [ask(limited, session=name) for name in "abaca"]
    assert answers == [[], [], "session_turns", [], []]
