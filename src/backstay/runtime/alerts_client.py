"""Reads alerts from a running Backstay, or else from its state folder."""

from pathlib import Path

from backstay.ledger.alerting.book import Book
from backstay.records.alert import AlertReport
from backstay.records.problem import Problem
from backstay.runtime.admin_client import AdminPort, NoAnswer
from backstay.storage import alerts as stored
from backstay.storage.state import StateFolder


class AlertsPort(AdminPort):
    def alerts(self) -> AlertReport:
        status, body = self._exchange("GET", "/api/alerts")
        return self._decode(status, body, AlertReport)


def read_alerts(admin: str | None, state: Path | None) -> AlertReport:
    """The running process goes first, since a failed disk leaves the folder's copy behind."""
    folder = StateFolder(state or Path("backstay-state"))
    if admin is not None or (state is None and not folder.path.exists()):
        return AlertsPort(admin, state).alerts()
    if not (folder.path / "version").is_file():
        raise Problem(
            f"{folder.path} is no state folder; name serve's with --state, or give --admin"
        )
    try:
        return AlertsPort(None, folder.path).alerts()
    except NoAnswer:
        book = Book(stored.load(folder.path / stored.NAME))
        note = "serve does not answer, so nothing is watched; these are the alerts that it last had"
        return AlertReport(book.firing, book.recent, [note])
