"""How long the console takes to open on a large fleet: `python -m benchmarks.console`."""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import median

from backstay.sim.server import SimServer
from backstay.sim.settings import SimSettings
from tests.support.browser import beside, chromium, tab
from tests.support.serve import BACKSTAY, serve

WINDOW = {"width": 1440, "height": 1080}
# Milliseconds from the start of navigation to the frame after the one that holds the verdict and
# every replica.
WATCH = """
window.opened = new Promise((resolve) => {
  const look = () => {
    const drawn = document.querySelectorAll(".tiles i").length
      || document.querySelectorAll(".replica").length;
    const isOpen = document.querySelector(".verdict") && drawn === REPLICAS;
    requestAnimationFrame(isOpen ? () => resolve(performance.now()) : look);
  };
  look();
});
"""


def measure(replicas, runs):
    servers = [SimServer(SimSettings()) for _ in range(replicas)]
    with beside(servers), chromium() as browser:
        fleet = [
            {"name": f"r{n}", "url": server.url, "node": f"n{n // 4}", "zone": f"dc-{n // 4 % 6}"}
            | {"region": "eu" if n // 4 % 6 < 3 else "us"}
            for n, server in enumerate(servers)
        ]
        times_ms = []
        with serve({"replicas": fleet}) as served:
            for _ in range(runs):
                with tab(browser, viewport=WINDOW) as (page, errors):  # with an empty cache
                    page.add_init_script(WATCH.replace("REPLICAS", str(replicas)))
                    page.goto(served.admin_url)
                    times_ms.append(page.evaluate("window.opened"))
                    assert not errors, errors
    print("| Simulated replicas | Openings | Median | Slowest |\n|---|---|---|---|")
    print(f"| {replicas} | {runs} | {median(times_ms):.0f} ms | {max(times_ms):.0f} ms |")


def photograph(path):
    """The demo, while it has lost a zone."""
    command = [*BACKSTAY, "demo", "--json", "--listen", "0", "--admin", "0", "--duration", "90s"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as demo, chromium() as browser:
        try:
            with tab(browser, viewport=WINDOW, color_scheme="dark") as (page, _):
                page.goto(json.loads(demo.stdout.readline())["console"])
                page.locator("#broken", has_text="Zone").wait_for()
                page.wait_for_timeout(4000)  # for the other panels to catch up
                page.screenshot(path=path)
        finally:
            demo.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=500)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--screenshot", type=Path, help="save a picture of the demo instead")
    arguments = parser.parse_args()
    if arguments.screenshot:
        photograph(arguments.screenshot)
    else:
        measure(arguments.replicas, arguments.runs)
