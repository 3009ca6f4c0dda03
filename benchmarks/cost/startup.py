"""Brings one gateway up in a scratch folder, and says which processes each of its rows covers."""

import asyncio
import os
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.cost import gateways, processes

START_TIMEOUT_S = 90


class NotStarted(Exception):
    """The message ends with the gateway's own last words."""


@dataclass(frozen=True)
class Target:
    port: int
    key: str
    rows: dict[str, psutil.Process]
    """The root of each row's process tree."""


def row_names(name: str) -> list[str]:
    return [name, "backstay-total"] if name == "backstay" else [name]


def gateway_child(supervisor: psutil.Process) -> psutil.Process:
    found = [
        child
        for child in supervisor.children()
        # A path may hold any word.
        if any("gateway" in word for word in child.cmdline() if "/" not in word)
    ]
    if len(found) != 1:
        raise NotStarted(f"the supervisor has {len(found)} children named gateway, not 1")
    return found[0]


def _free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


async def _until_ready(root: psutil.Process, urls: list[str], log: Path) -> None:
    waiting = list(urls)
    with suppress(TimeoutError):
        async with asyncio.timeout(START_TIMEOUT_S), httpx.AsyncClient(trust_env=False) as client:
            while root.status() != psutil.STATUS_ZOMBIE:
                with suppress(httpx.TransportError):
                    while waiting and (await client.get(waiting[0])).is_success:
                        del waiting[0]
                if not waiting:
                    return
                await asyncio.sleep(0.05)
    last_words = " ".join(log.read_text(errors="replace").split())[-300:]
    raise NotStarted(f"{waiting[0]} never answered 200; the log ends {last_words!r}")


@asynccontextmanager
async def started(
    name: str, program: Path, replicas: list[str], core: int | None
) -> AsyncIterator[Target]:
    with tempfile.TemporaryDirectory(prefix="cost-", ignore_cleanup_errors=True) as folder:
        site = gateways.Site(Path(folder), *_free_ports(), replicas, f"sk-{secrets.token_hex(24)}")
        launch = gateways.LAUNCHES[name](site)
        # No proxy, credential or tracing setting of the user's reaches a gateway.
        env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": folder, "HF_HUB_OFFLINE": "1"}
        log = site.folder / "output.log"
        command = [str(program), *launch.arguments]
        with processes.spawn(command, env | launch.env, log, core) as root:
            await _until_ready(root, launch.ready_urls, log)
            roots = [gateway_child(root), root] if gateways.is_backstay(name) else [root]
            yield Target(site.port, site.key, dict(zip(row_names(name), roots, strict=False)))
