"""The file of firing and recent alerts. It is apart from the ledger, whose failure is an alert."""

from pathlib import Path

import msgspec

from backstay.records.alert import Alert
from backstay.records.problem import Problem
from backstay.storage.files import write_whole

NAME = "alerts.json"
FORMAT = 1
_MOST_BYTES = 16 * 2**20


class _Stored(msgspec.Struct):
    format: int
    alerts: msgspec.Raw = msgspec.Raw()


def encode(alerts: list[Alert]) -> bytes:
    return msgspec.json.encode(_Stored(FORMAT, msgspec.Raw(msgspec.json.encode(alerts)))) + b"\n"


def load(path: Path) -> list[Alert]:
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES).decode("utf-8-sig")
        stored = msgspec.json.decode(text, type=_Stored)
        if stored.format <= FORMAT:
            return msgspec.json.decode(stored.alerts, type=list[Alert])
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Problem(f"cannot read {path}: {error.strerror}; make it readable") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Problem(f"{path} is damaged; delete it to forget past alerts") from None
    raise Problem(
        f"{path} has format {stored.format}, and this Backstay reads up to {FORMAT}; "
        "upgrade Backstay, or delete it to forget past alerts"
    )


def store(path: Path, content: bytes) -> None:
    try:
        write_whole(path, content)
    except OSError as error:
        raise Problem(
            f"cannot write {path}: {error.strerror}; until it can be, a restart may repeat alerts"
        ) from None
