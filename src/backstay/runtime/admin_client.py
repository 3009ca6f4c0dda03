"""Finds a running Backstay's admin port, and calls it."""

import os
import re
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlencode

import httpx
import msgspec

from backstay.config.faults import printable
from backstay.config.schema import Admin, Config
from backstay.config.values import Address, parse_address
from backstay.console.report import StatusReport
from backstay.records.problem import Problem
from backstay.runtime.ports import reachable
from backstay.storage.state import StateFolder

TOKEN_VARIABLE = "BACKSTAY_ADMIN_TOKEN"
TIMEOUT_S = 10.0
CHANGE_TIMEOUT_S = 40.0  # longer than the admin port waits for a reload
MAX_REPLY_BYTES = 16 * 2**20

_Reply = TypeVar("_Reply")


class NoAnswer(Exception):
    """Backstay is not there, or not well. Unlike a Problem, this is a failed check."""


class _Cause(msgspec.Struct):
    message: str


class _Refused(msgspec.Struct):
    error: _Cause


class AdminPort:
    def __init__(self, admin: str | None, state: Path | None) -> None:
        self._folder = StateFolder(state or Config.model_fields["state"].default)
        self._address = _address(admin, self._folder, named=state is not None)

    def status(self) -> StatusReport:
        status, body = self._exchange("GET", "/api/status")
        return self._decode(status, body, StatusReport)

    def change(self, route: str, reply: type[_Reply], **query: str | bool) -> _Reply:
        """Raises a Problem if the change is refused, and NoAnswer if it could not be made."""
        status, body = self._exchange("POST", f"{route}?{urlencode(query, errors='replace')}")
        if status == 200:
            return self._decode(status, body, reply)
        lines = self._decode(status, body, _Refused).error.message.split("\n")
        raise (Problem if status < 500 else NoAnswer)("\n".join(map(printable, lines)))

    def _exchange(self, method: str, path: str) -> tuple[int, bytes]:
        status, body = _send(self._address, method, path, None)
        # Only a port that asks for the token is shown it.
        if status in (401, 403) and (token := _token(self._folder)):
            status, body = _send(self._address, method, path, token)
        if status in (401, 403):
            raise Problem(
                f"{self._address} needs its admin token; set {TOKEN_VARIABLE} to it, "
                "or name the state folder that holds it with --state"
            )
        return status, body

    def _decode(self, status: int, body: bytes, reply: type[_Reply]) -> _Reply:
        try:
            return msgspec.json.decode(body, type=reply)
        except (msgspec.DecodeError, UnicodeError):
            raise NoAnswer(
                f"{self._address} answered {status}, but not with Backstay's status; "
                "give --admin the admin port, not the gateway's"
            ) from None


def fetch_status(admin: str | None, state: Path | None) -> StatusReport:
    return AdminPort(admin, state).status()


def _address(admin: str | None, folder: StateFolder, *, named: bool) -> Address:
    if admin is None:
        if running := folder.find_running():
            admin = running.admin
        elif named:
            raise NoAnswer(f"no backstay serve is using {folder.path}; start one, or give --admin")
        else:
            return Admin().listen
    try:
        return reachable(parse_address(admin.removeprefix("http://").rstrip("/")))
    except ValueError as error:
        raise Problem(f"--admin: {error}") from None


def _token(folder: StateFolder) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise Problem(f"{TOKEN_VARIABLE} holds more than a token; write ASCII with no spaces")
    return token or folder.find_admin_token()


def _send(address: Address, method: str, path: str, token: str | None) -> tuple[int, bytes]:
    headers = {"authorization": f"Bearer {token}"} if token else {}
    body, timeout_s = bytearray(), TIMEOUT_S if method == "GET" else CHANGE_TIMEOUT_S
    try:
        with httpx.stream(
            method, f"http://{address}{path}", headers=headers, timeout=timeout_s, trust_env=False
        ) as reply:
            for part in reply.iter_bytes():
                body += part
                if len(body) > MAX_REPLY_BYTES:
                    break
    except (httpx.InvalidURL, UnicodeError):
        raise Problem("--admin: write HOST:PORT, such as 127.0.0.1:8081") from None
    except httpx.ConnectError:
        raise NoAnswer(
            f"nothing listens on {address}; start backstay serve, or name its port with --admin"
        ) from None
    except httpx.TimeoutException:
        raise NoAnswer(f"{address} did not answer within {timeout_s:g} s") from None
    except httpx.HTTPError:
        raise NoAnswer(f"{address} did not answer as an admin port; check --admin") from None
    return reply.status_code, bytes(body)
