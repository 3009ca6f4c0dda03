"""Scenarios, with callers that talk straight to a mock replica."""

import psutil
import pytest

from benchmarks.cost import scenarios
from benchmarks.cost.pacer import Pacer
from benchmarks.cost.replica import Replica
from benchmarks.cost.scenarios import Requests, Streams
from benchmarks.cost.startup import Target


async def measure(scenario, pacer):
    replica = Replica(pacer)
    server = await replica.listen()
    try:
        target = Target(server.sockets[0].getsockname()[1], "key", {"row": psutil.Process()})
        return await scenario.measure(target, pacer, window_s=0.5), replica
    finally:
        server.close()


@pytest.mark.parametrize(
    "scenario",
    [
        Requests("requests", size_bytes=1024, per_second=100, connections=4, warm_up_s=0),
        Streams("streams", count=5, gap_ms=10, warm_up_s=0),
    ],
    ids=lambda scenario: scenario.title,
)
async def test_a_faithful_endpoint_gets_a_figure_and_leaves_the_replica_idle(scenario):
    result, replica = await measure(scenario, Pacer())
    assert result.faults == []
    assert result.value("row") > 0
    assert (replica.running, replica.kv_tokens) == (0, 0)


async def test_a_run_with_fewer_streams_than_asked_gets_no_figure(monkeypatch):
    class ThreeAtOnce(Pacer):
        held = 0

        def join(self, step):
            self.held += 1
            super().join(step if self.held <= 3 else lambda: not self.finishing or step())

    monkeypatch.setattr(scenarios, "OPEN_TIMEOUT_S", 0.5)
    scenario = Streams("streams", count=5, gap_ms=10, memory=True, warm_up_s=0)
    result, _ = await measure(scenario, ThreeAtOnce())
    assert result.value("row") is None
    assert "of 5 streams were receiving tokens" in result.faults[0]
