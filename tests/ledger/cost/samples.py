"""Records, configs and reports for the cost tests."""

from backstay.config.schema import Config
from backstay.ledger.cost.report import Question, report
from backstay.ledger.cost.window import Asked
from tests.support.ledger import ended

DAY = 86400
HOUR = 3600
T0 = 1_767_225_600  # 2026-01-01 00:00 UTC
PRICE = {"model": "m", "input": "5", "output": "25"}


def config(*replicas, **costs):
    """A replica is its settings. They are named a1, a2 and so on."""
    named = [
        {"url": f"http://127.0.0.1:{8000 + i}", "name": f"a{i}"} | replica
        for i, replica in enumerate(replicas or [{"gpus": 1}], 1)
    ]
    return Config.model_validate({"replicas": named, "costs": costs})


def used(at_s, input_tokens=100, output_tokens=900, cached_tokens=0, **changes):
    tokens = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return ended(at_s, cached_tokens=cached_tokens, **{"is_counted": True} | tokens | changes)


def ask(database, given=None, *, now=T0 + HOUR, secret=b"", window=None, **question):
    with database.reading() as connection:
        return report(connection, Question(Asked(**window or {}), **question), now, given, secret)
