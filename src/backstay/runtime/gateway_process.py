"""The gateway child: the gateway itself, its journal and its end of the link."""

import asyncio
import contextlib
import gc
import logging
import resource

from msgspec.structs import replace

from backstay.config.changes import changes
from backstay.config.schema import Config
from backstay.gateway import events
from backstay.gateway.bugs import log_bug
from backstay.gateway.service import Gateway
from backstay.records.problem import Problem
from backstay.records.status import GatewayStatus
from backstay.runtime import link
from backstay.runtime.lifeline import Lifeline, adopt
from backstay.storage import segments
from backstay.storage.journal_writer import JournalWriter, SegmentFiles
from backstay.storage.state import StateFolder
from backstay.storage.taints import TaintWriter

FLUSH_S = 3.0
TAINTS_FLUSH_S = 0.5
# Requests free themselves by reference counts, so the collector has little to find.
GC_THRESHOLDS = (50_000, 20, 20)

_log = logging.getLogger("backstay.gateway")


async def run(lifeline: Lifeline) -> None:
    handoff = lifeline.handoff
    config = Config.model_validate_json(handoff.config_json)
    listener, link_end = adopt(handoff.listener_fd), adopt(handoff.link_fd)
    _raise_descriptor_limit()
    state = StateFolder(config.state)
    files = SegmentFiles(state.journal, first=handoff.first_segment)
    is_restart = any(n >= handoff.first_segment for n in segments.numbers(state.journal))
    files.mark_start()
    journal, taints = JournalWriter(files), TaintWriter(state.path)
    events.recorder = journal.note
    if is_restart:
        line = "the gateway process was restarted; any request that it had open is lost"
        events.record(events.event("gateway", "", line, "warning"))
    else:
        events.record(events.event("gateway", "", "the gateway started"))
    gateway = Gateway(config, secret=handoff.secret, record=journal.append)
    gateway.canaries.record = taints.put
    gateway.advise(state.advice())  # before the first request, which may be waiting already

    def status() -> GatewayStatus:
        now = gateway.status()
        warnings = [*now.warnings, *filter(None, (journal.fault, taints.fault))]
        return replace(now, records_lost=journal.lost, warnings=warnings)

    def pardon(fingerprint: str) -> None:
        gateway.pardon(fingerprint)
        line = f"an operator cleared request {fingerprint} from quarantine"
        events.record(events.event("quarantine", "", line))

    async def hurry_when_told() -> None:
        await lifeline.told_to_hurry()
        gateway.hurry()

    async def reload_when_told() -> None:
        nonlocal config
        async for config_json in lifeline.configs():
            try:
                await gateway.reconfigure(new := Config.model_validate_json(config_json))
            except Problem as problem:
                lifeline.report(str(problem))
            except Exception as error:  # it must not end the requests
                log_bug(error)
                lifeline.report("a fault in the gateway; see serve's log, and restart serve")
            else:
                _note_reload(config, new)
                config = new
                lifeline.report()

    await gateway.start(listener)
    gc.collect()
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    lifeline.report()

    async with asyncio.TaskGroup() as tasks:
        answering = tasks.create_task(link.answer(link_end, status, gateway.advise, pardon))
        beating = tasks.create_task(journal.beat())
        reloading = tasks.create_task(reload_when_told())
        await lifeline.told_to_stop()
        journal.note_port_closed()
        events.record(events.event("gateway", "", "the gateway was told to stop"))
        reloading.cancel()
        hurrying = tasks.create_task(hurry_when_told())
        await gateway.stop(config.shutdown_grace)
        answering.cancel()
        beating.cancel()
        hurrying.cancel()
    if not journal.close(FLUSH_S):
        _log.warning("the disk did not take the journal's last records within %g s", FLUSH_S)
    taints.close(TAINTS_FLUSH_S)


def _note_reload(old: Config, new: Config) -> None:
    line = "the config was reloaded"
    try:
        line += f": {', '.join(changes(old, new)) or 'no key has changed'}"
    except Exception as error:  # it must not end the requests
        log_bug(error)
    events.record(events.event("reload", "", line))


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
