from backstay.config.alerts import Alerts
from backstay.ledger.alerting import conditions
from backstay.ledger.alerting.book import MOST_RECENT, MOST_TRIES, Book

URL = "http://127.0.0.1:1"  # never called
HOOK = Alerts(receivers={"hook": {"url": URL}})
DOWN = conditions.gateway_down(HOOK)


def deliver(book, config, now, error=""):
    due = [message for message in book.owed(config) if message.due_s <= now]
    for message in due:
        book.settle(message, error, now)
    return [(message.receiver, message.status) for message in due]


def test_a_webhook_hears_once_that_an_alert_fires_and_once_that_it_is_resolved():
    book, told = Book(), []
    for now in range(0, 2000, 10):
        book.update(HOOK, [DOWN] * (now < 1000), now)
        told += deliver(book, HOOK, now)
    assert told == [("hook", "firing"), ("hook", "resolved")]


def test_retries_slow_down_and_end_and_the_resolution_is_still_sent():
    book = Book()
    book.update(HOOK, [DOWN], 0)
    tries = [now for now in range(9000) if deliver(book, HOOK, now, "it answered 500")]
    assert tries[:4] == [0, 1, 3, 7] and len(tries) == MOST_TRIES
    assert book.failing(HOOK, 9000) == {"hook": "it answered 500"}
    book.update(HOOK, [], 9000)
    assert deliver(book, HOOK, 9000) == [("hook", "resolved")]
    assert not book.failing(HOOK, 9000)


def test_a_receiver_that_was_away_hears_of_one_key_in_order():
    book = Book()
    for now, holding in enumerate(([DOWN], [], [DOWN])):
        book.update(HOOK, holding, now)
    told = [status for now in range(3, 9) for _, status in deliver(book, HOOK, now)]
    assert told == ["firing", "resolved", "firing"]


def test_alertmanager_is_reminded_each_minute_and_told_of_the_end_at_once():
    config, book = Alerts(receivers={"am": {"url": URL, "kind": "alertmanager"}}), Book()
    book.update(config, [DOWN], 0)
    assert [now for now in range(130) if deliver(book, config, now)] == [0, 60, 120]
    book.update(config, [], 130)
    assert deliver(book, config, 130) == [("am", "resolved")]
    assert not list(book.owed(config))


def test_receivers_get_only_their_recipients_and_the_heartbeat_repeats():
    switch, other = {"url": URL, "recipients": ["heartbeat"]}, {"url": URL, "recipients": ["ml"]}
    config, book = Alerts(receivers={"hook": {"url": URL}, "switch": switch, "ml": other}), Book()
    book.update(config, [DOWN, conditions.heartbeat()], 0)
    told = [name for now in range(130) for name, _ in deliver(book, config, now)]
    assert told == ["hook", "switch", "switch", "switch"]


def test_the_history_is_bounded_and_drops_nothing_that_fires():
    book = Book()
    for now in range(2 * MOST_RECENT + 50):
        book.update(HOOK, [conditions.records_lost(HOOK), *[DOWN] * (now % 2)], now)
    assert len(book.recent) == MOST_RECENT and book.firing[0].started_s == 0
