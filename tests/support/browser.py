"""A real Chromium, for tests marked `real`, and simulated engines that run beside it."""

import asyncio
import contextlib
import shutil
import threading

from playwright.sync_api import sync_playwright

from backstay.records.problem import Problem
from tests.support.llamacpp import needing_real
from tests.support.serve import PATIENCE_S


@contextlib.contextmanager
def chromium():
    with needing_real():
        found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
        if not (program := next(filter(None, found), None)):
            raise Problem("chromium is not on PATH; run `make chromium`")
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=program)) as browser,
    ):
        yield browser


@contextlib.contextmanager
def tab(browser, **options):
    """A page, and a list of what it has logged as an error or thrown."""
    errors = []
    with contextlib.closing(browser.new_context(**options)) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        page = context.new_page()
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page, errors


@contextlib.contextmanager
def beside(servers):
    """Runs SimServers on a thread's loop. Gives a function that runs a coroutine there."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(PATIENCE_S)

    try:
        for server in servers:
            run(server.start())
        yield run
    finally:
        for server in servers:
            run(server.stop())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
