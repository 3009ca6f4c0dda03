"""`backstay serve`: holds the ports and the state folder, and keeps the two children running."""

import asyncio
import functools
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from backstay.config.schema import Config
from backstay.config.warnings import weak_settings
from backstay.records.problem import Problem
from backstay.runtime import link, ports
from backstay.runtime.handoff import Handoff
from backstay.runtime.keeper import Keeper
from backstay.runtime.logs import logging_as
from backstay.runtime.reloader import Reloader
from backstay.storage import segments
from backstay.storage.state import Running, StateFolder

_log = logging.getLogger("backstay.serve")


class Supervisor:
    """Holding the listening sockets here lets callers wait in them while a child restarts."""

    def __init__(
        self,
        config: Config,
        listener: socket.socket,
        admin: socket.socket,
        load: Callable[[], Config] | None = None,
    ) -> None:
        """`load` reads the config again, where that can be done."""
        self._listener, self._admin = listener, admin
        self.config = self._with_real_ports(config)
        self.reloader = Reloader(config, load)
        self._stop = asyncio.Event()
        self._hurry = asyncio.Event()

    def stop(self) -> None:
        """Drain and stop. A second call ends the requests that are still open."""
        (self._hurry if self._stop.is_set() else self._stop).set()

    async def run(self, on_serving: Callable[[Config], None]) -> None:
        state = StateFolder(self.config.state)
        gateway_end, control_end = link.pair()
        reload_end, asking_end = link.pair()
        with gateway_end, control_end, reload_end, asking_end, state.claim():
            segments.refuse_newer(state.journal)
            state.advice()  # if it is unreadable, say so once and not from each child
            gateway, control = self._keepers(state, gateway_end, control_end, asking_end)
            state.announce(
                Running(os.getpid(), str(self.config.listen), str(self.config.admin.listen))
            )
            serving = asyncio.create_task(gateway.run())
            controlling = asyncio.create_task(control.run())
            stopped = asyncio.create_task(self._stop.wait())
            apply = functools.partial(self._apply, state, gateway, control)
            reloading = asyncio.create_task(self.reloader.run(apply, control_end))
            answering = asyncio.create_task(self.reloader.answer(reload_end))
            try:
                either: list[asyncio.Future[Any]] = [gateway.started, stopped]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not stopped.done():
                    if problem := gateway.started.result().problem:
                        raise Problem(problem)
                    on_serving(self.config)
                await stopped
                _log.info(
                    "stopping: open requests have %g s to finish; signal again to end them now",
                    self.config.shutdown_grace,
                )
            finally:
                stopped.cancel()
                await self._drain(gateway, serving)
                gateway_end.close()  # the control process learns at once that nobody will answer
                reloading.cancel()
                answering.cancel()
                control.stop(0)
                await asyncio.wait([reloading, answering])
                await controlling

    def _with_real_ports(self, config: Config) -> Config:
        admin = config.admin.model_copy(
            update={"listen": ports.bound(config.admin.listen, self._admin)}
        )
        return config.model_copy(
            update={"listen": ports.bound(config.listen, self._listener), "admin": admin}
        )

    async def _apply(
        self, state: StateFolder, gateway: Keeper, control: Keeper, config: Config
    ) -> None:
        """The gateway goes first, since it alone may refuse."""
        if self._stop.is_set():
            raise Problem("serve is stopping; its next start will read the config")
        if config.telemetry.log_format != self.config.telemetry.log_format:
            raise Problem(
                "telemetry.log_format cannot change while Backstay runs; "
                "undo that, or restart serve"
            )
        config = self._with_real_ports(config)
        config_json = _for_children(config, state)
        if problem := await gateway.offer(config_json):
            raise Problem(problem)
        control.impose(config_json)
        self.config = config

    def _keepers(
        self,
        state: StateFolder,
        gateway_end: socket.socket,
        control_end: socket.socket,
        asking_end: socket.socket,
    ) -> tuple[Keeper, Keeper]:
        gateway = Handoff(
            config_json=_for_children(self.config, state),
            secret=state.secret(),
            listener_fd=self._listener.fileno(),
            link_fd=gateway_end.fileno(),
            first_segment=segments.next_number(state.journal),
            started_s=time.time(),
            log_level=_log.getEffectiveLevel(),
            logs_json=self.config.telemetry.log_format == "json",
        )
        control = replace(
            gateway,
            listener_fd=self._admin.fileno(),
            link_fd=control_end.fileno(),
            supervisor_fd=asking_end.fileno(),
        )
        return Keeper("gateway", gateway), Keeper("control", control)

    async def _drain(self, gateway: Keeper, serving: asyncio.Task[None]) -> None:
        gateway.stop(self.config.shutdown_grace)
        self._listener.close()  # or new callers would wait in it for nobody
        hurried = asyncio.create_task(self._hurry.wait())
        await asyncio.wait([serving, hurried], return_when=asyncio.FIRST_COMPLETED)
        if hurried.done():
            gateway.hurry()
        hurried.cancel()
        await serving


def _for_children(config: Config, state: StateFolder) -> str:
    admin = config.admin.model_copy(update={"token": config.admin.token or state.admin_token()})
    return config.model_copy(update={"admin": admin}).model_dump_json()


def serve(
    config: Config, on_serving: Callable[[Config], None], load: Callable[[], Config] | None
) -> None:
    """Serve until SIGTERM or SIGINT. `on_serving` gets the config with its real ports."""

    def warn_and_announce(running: Config) -> None:
        for warning in weak_settings(running):
            _log.warning("%s", warning)
        on_serving(running)

    async def supervise(supervisor: Supervisor) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, supervisor.stop)
        loop.add_signal_handler(signal.SIGINT, supervisor.stop)
        loop.add_signal_handler(signal.SIGHUP, supervisor.reloader.want)
        await supervisor.run(warn_and_announce)

    with (
        ports.listen(config.listen, "--listen") as listener,
        ports.listen(config.admin.listen, "--admin") as admin,
        logging_as("serve", logging.INFO, as_json=config.telemetry.log_format == "json"),
    ):
        asyncio.run(supervise(Supervisor(config, listener, admin, load)))
