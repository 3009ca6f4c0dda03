"""Logs an unexpected error without its message, which might quote a prompt."""

import logging
import traceback


def log_bug(error: BaseException) -> None:
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("backstay.gateway").error("unexpected %s\n%s", type(error).__name__, where)
