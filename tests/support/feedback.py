"""Reports and regression cases for tests."""

from backstay.ledger import feedback
from backstay.ledger.case_format import Case, Message


def report(database, request, category="wrong_source", *, now, most=1000, sender=""):
    with database.writing() as connection:
        return feedback.submit(connection, request, category, sender=sender, most=most, now=now)


def case(name="capital", prompt="What is the capital of France?", **changes):
    fields = {"reason": "Gave another city", "must_hold": ["Paris"]} | changes
    return Case(name=name, messages=[Message("user", prompt)], **fields)


def on_disk(folder):
    """Every byte of the ledger's files."""
    return b"".join(path.read_bytes() for path in folder.glob("ledger.sqlite*"))
