"""The control child: follows the journal, and serves the admin port."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from backstay.config.schema import Config
from backstay.config.warnings import weak_settings
from backstay.console.adviser import Adviser
from backstay.console.app import admin_app
from backstay.console.control import Control
from backstay.console.features import FEATURES
from backstay.console.follower import Follower
from backstay.console.queues import Queues
from backstay.runtime import link, reloader
from backstay.runtime.lifeline import Lifeline, adopt
from backstay.storage.journal_reader import JournalReader
from backstay.storage.state import StateFolder

MAX_CONNECTIONS = 256
STOP_S = 3


class _Server(uvicorn.Server):
    """Stops by the lifeline and not by signals, and has no timer to wake it while idle."""

    def __init__(self, config: uvicorn.Config, lifeline: Lifeline) -> None:
        super().__init__(config)
        self._lifeline = lifeline

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        self._lifeline.report()
        await self._lifeline.told_to_stop()


async def run(lifeline: Lifeline) -> None:
    handoff = lifeline.handoff
    config = Config.model_validate_json(handoff.config_json)
    state, link_end = StateFolder(config.state), adopt(handoff.link_fd)
    follower = Follower(JournalReader(state.journal, first=handoff.first_segment))
    adviser = Adviser(state, lambda advice: link.ask(link_end, advice=advice))
    assert handoff.supervisor_fd is not None
    supervisor_end = adopt(handoff.supervisor_fd)

    control = Control(config, state, handoff.secret, functools.partial(link.ask, link_end))
    features = [feature(control) for feature in FEATURES]
    queues = Queues()

    def build(config: Config) -> ASGIApp:
        return admin_app(
            config,
            follower,
            ask_gateway=functools.partial(link.ask, link_end),
            adviser=adviser,
            ask_pardon=functools.partial(link.ask_pardon, link_end),
            ask_reload=functools.partial(reloader.ask, supervisor_end),
            started_s=handoff.started_s,
            warnings=weak_settings(config),
            routers=[feature.router for feature in features],
            control=control,
            queues=queues,
        )

    app = build(config)

    async def current_app(scope: Scope, receive: Receive, send: Send) -> None:
        await app(scope, receive, send)

    async def reload_when_told() -> None:
        nonlocal app
        async for config_json in lifeline.configs():
            control.config = Config.model_validate_json(config_json)
            app = build(control.config)

    settings = uvicorn.Config(
        current_app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=STOP_S,
    )
    async with asyncio.TaskGroup() as tasks:
        jobs = [follower.run(), adviser.run(), reload_when_told(), control.keep_ledger()]
        jobs.append(queues.watch(control.ask_gateway))
        running = [tasks.create_task(job) for job in (*jobs, *(f.run() for f in features))]
        await _Server(settings, lifeline).serve([adopt(handoff.listener_fd)])
        for task in running:
            task.cancel()
