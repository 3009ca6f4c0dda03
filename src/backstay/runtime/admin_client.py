"""Finds a running Backstay's admin port, and reads from it."""

import os
import re
from pathlib import Path

import httpx
import msgspec

from backstay.config.schema import Admin, Config
from backstay.config.values import Address, parse_address
from backstay.console.report import StatusReport
from backstay.records.problem import Problem
from backstay.runtime.ports import reachable
from backstay.storage.state import StateFolder

TOKEN_VARIABLE = "BACKSTAY_ADMIN_TOKEN"
TIMEOUT_S = 10.0
MAX_REPLY_BYTES = 16 * 2**20


class NoAnswer(Exception):
    """Backstay is not there, or not well. Unlike a Problem, this is a failed check."""


def fetch_status(admin: str | None, state: Path | None) -> StatusReport:
    folder = StateFolder(state or Config.model_fields["state"].default)
    address = _address(admin, folder, named=state is not None)
    status, body = _get(address, "/api/status", None)
    # Only a port that asks for the token is shown it.
    if status in (401, 403) and (token := _token(folder)):
        status, body = _get(address, "/api/status", token)
    if status in (401, 403):
        raise Problem(
            f"{address} needs its admin token; set {TOKEN_VARIABLE} to it, "
            "or name the state folder that holds it with --state"
        )
    try:
        return msgspec.json.decode(body, type=StatusReport)
    except (msgspec.DecodeError, UnicodeError):
        raise NoAnswer(
            f"{address} answered {status}, but not with Backstay's status; "
            "give --admin the admin port, not the gateway's"
        ) from None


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


def _get(address: Address, path: str, token: str | None) -> tuple[int, bytes]:
    headers = {"authorization": f"Bearer {token}"} if token else {}
    body = bytearray()
    try:
        with httpx.stream(
            "GET", f"http://{address}{path}", headers=headers, timeout=TIMEOUT_S, trust_env=False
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
        raise NoAnswer(f"{address} did not answer within {TIMEOUT_S:g} s") from None
    except httpx.HTTPError:
        raise NoAnswer(f"{address} did not answer as an admin port; check --admin") from None
    return reply.status_code, bytes(body)
