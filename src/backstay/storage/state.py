"""The state folder: its format version, its lock, secrets, drains and where `serve` listens."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import msgspec

from backstay.records.advice import Advice
from backstay.records.problem import Problem
from backstay.storage.files import write_whole

VERSION = 1
SECRET_BYTES = 32
DRAINS_FORMAT = 1
_MOST_BYTES = 4096  # every file here but the journal and the drains is far smaller
_MOST_DRAINS_BYTES = 16 * 2**20


class Running(msgspec.Struct):
    """The `serve` that holds the folder. Its addresses are `HOST:PORT`, with the real ports."""

    pid: int
    listen: str
    admin: str


class _Drains(msgspec.Struct):
    format: int
    advice: msgspec.Raw = msgspec.Raw()


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "journal"
        self.ledger = path / "ledger.sqlite"

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Make the folder if need be, and hold it against any other `serve`."""
        with self._explained():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = self._open_lock()
        try:
            with self._explained():
                self._lock(lock)
                if not self._has_version():
                    self._write("version", b"%d\n" % VERSION)
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    (self.path / "serve.json").unlink()
        finally:
            os.close(lock)

    def secret(self) -> bytes:
        """The key for salts and hashes, made at the first call."""
        with self._explained():
            secret = self._read("secret")
            if secret is None:
                secret = secrets.token_bytes(SECRET_BYTES)
                self._write("secret", secret)
        if len(secret) != SECRET_BYTES:
            raise self._damaged("secret")
        return secret

    def admin_token(self) -> str:
        """The admin token, made at the first call."""
        if (token := self.find_admin_token()) is None:
            token = secrets.token_urlsafe(32)
            with self._explained():
                self._write("admin-token", f"{token}\n".encode())
        return token

    def find_admin_token(self) -> str | None:
        with self._explained():
            stored = self._read("admin-token")
        if stored is None:
            return None
        if not re.fullmatch(rb"[!-~]+", stored.strip()):
            raise self._damaged("admin-token")
        return stored.strip().decode()

    def advice(self) -> Advice:
        """The drains and rollbacks that were last stored."""
        with self._explained():
            stored = self._read("drains.json", _MOST_DRAINS_BYTES)
        if stored is None:
            return Advice()
        path = self.path / "drains.json"
        try:
            drains = msgspec.json.decode(stored, type=_Drains)
            if drains.format <= DRAINS_FORMAT:
                return msgspec.json.decode(drains.advice, type=Advice)
        except (msgspec.DecodeError, UnicodeError):
            raise Problem(
                f"{path} is damaged; restore it, or delete it to undo every drain and rollback"
            ) from None
        raise Problem(
            f"{path} has format {drains.format}, and this Backstay reads up to {DRAINS_FORMAT}; "
            "upgrade Backstay, or delete it to undo every drain and rollback"
        )

    def store_advice(self, advice: Advice) -> None:
        drains = _Drains(DRAINS_FORMAT, msgspec.Raw(msgspec.json.encode(advice)))
        try:
            self._write("drains.json", msgspec.json.encode(drains) + b"\n")
        except OSError as error:
            raise Problem(
                f"cannot write to the state folder {self.path} ({error.strerror}), "
                "so nothing changed; make it writable and try again"
            ) from None

    def announce(self, running: Running) -> None:
        # Only a convenience for the CLI, so a full disk must not stop a start.
        with contextlib.suppress(OSError):
            self._write("serve.json", msgspec.json.encode(running) + b"\n")

    def find_running(self) -> Running | None:
        try:
            self._has_version()
            return msgspec.json.decode(self._read("serve.json") or b"", type=Running)
        except (OSError, msgspec.DecodeError):
            return None

    def _open_lock(self) -> int:
        try:
            return os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            # A disk that has turned read-only must not stop a restart.
            if error.errno != errno.EROFS or not (self.path / "lock").exists():
                raise
            return os.open(self.path / "lock", os.O_RDONLY)

    def _lock(self, lock: int) -> None:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            running = self.find_running()
            who = f" (pid {running.pid})" if running else ""
            raise Problem(
                f"another backstay serve{who} is using the state folder {self.path}; "
                "stop it, or choose another folder with --state"
            ) from None

    def _has_version(self) -> bool:
        stored = self._read("version")
        if stored is None:
            return False
        if not stored.strip().isdigit():
            raise self._damaged("version")
        if int(stored) > VERSION:
            raise Problem(
                f"the state folder {self.path} has format {int(stored)}, and this Backstay reads "
                f"up to {VERSION}; upgrade Backstay, or choose another folder with --state"
            )
        return True

    def _read(self, name: str, most_bytes: int = _MOST_BYTES) -> bytes | None:
        try:
            with (self.path / name).open("rb") as file:
                return file.read(most_bytes)
        except FileNotFoundError:
            return None

    def _write(self, name: str, content: bytes) -> None:
        write_whole(self.path / name, content)

    def _damaged(self, name: str) -> Problem:
        return Problem(f"{self.path / name} is damaged; restore it, or delete it to get a new one")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise Problem(
                f"cannot use the state folder {self.path}: {cause}; choose another with --state"
            ) from None
