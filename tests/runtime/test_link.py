import asyncio

import psutil
import pytest

from backstay.runtime import link
from tests.console.samples import gateway_status, replica_status


@pytest.fixture
def ends():
    gateway_end, control_end = link.pair()
    with gateway_end, control_end:
        yield gateway_end, control_end


async def test_many_callers_each_get_a_status_larger_than_the_socket_buffer(ends):
    status = gateway_status(replicas=[replica_status(str(n)) for n in range(2000)])
    answering = asyncio.create_task(link.answer(ends[0], lambda: status))
    assert await asyncio.gather(*(link.ask(ends[1], 30) for _ in range(5))) == [status] * 5
    answering.cancel()


async def test_calls_that_nobody_answered_leak_nothing_and_spoil_no_later_call(ends):
    before = psutil.Process().num_fds()
    assert not any(await asyncio.gather(*(link.ask(ends[1], 0.01) for _ in range(400))))
    answering = asyncio.create_task(link.answer(ends[0], gateway_status))
    while not await link.ask(ends[1], 30):  # the old calls may still fill the queue
        await asyncio.sleep(0.01)
    assert psutil.Process().num_fds() <= before + 1
    answering.cancel()


async def test_a_status_that_fails_does_not_end_the_answering(ends):
    answers = iter([lambda: 1 / 0, gateway_status])
    answering = asyncio.create_task(link.answer(ends[0], lambda: next(answers)()))
    assert await link.ask(ends[1], 30) is None
    assert await link.ask(ends[1], 30) == gateway_status()
    answering.cancel()
