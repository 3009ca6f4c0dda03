"""Tells the gateway's news, to the log and to the timeline."""

import logging
import time
from collections.abc import Callable

from backstay.records.event import Event, Kind, Level, one_line

# Like the log, it is one for the whole process, which sets it before its gateway is built.
recorder: Callable[[Event], None] | None = None

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING}
_log = logging.getLogger("backstay.gateway")


def event(
    kind: Kind,
    subject: str,
    text: str,
    level: Level = "info",
    *,
    time_s: float | None = None,
    request_id: str | None = None,
) -> Event:
    """The ledger keeps one of those that are alike in all, so one with its own time may repeat."""
    return Event(time_s or time.time(), kind, subject, text, level, request_id)


def tell(news: Event) -> None:
    _log.log(_LEVELS[news.level], "%s", news.text)
    record(news)


def record(news: Event) -> None:
    """For news that needs no line in the gateway's log."""
    if recorder is not None:
        subject, text = one_line(news.subject), one_line(news.text)
        recorder(Event(news.time_s, news.kind, subject, text, news.level, news.request_id))
