"""Logs an unexpected error without its message, which might quote a prompt."""

import logging
import traceback


def log_bug(error: BaseException, request_id: str = "") -> None:
    where = "".join(traceback.format_tb(error.__traceback__))
    what = type(error).__name__ + (f" in {request_id}" if request_id else "")
    log = logging.getLogger("backstay.gateway")
    log.error("unexpected %s\n%s", what, where, extra={"request_id": request_id})
