"""What was sent before a seam is counted in full, whichever engine counts it."""

from tests.support.gateway import CHAT
from tests.support.judge import hear, request
from tests.support.virtual import run


def test_reasoning_from_vllm_is_still_counted_when_sglang_takes_over():
    body = request("reasoning", temperature=0, stream_options={"include_usage": True})

    async def scenario(lab):
        a, b = await lab.sim(reasoning_tokens=8), await lab.sim(engine="sglang", reasoning_tokens=8)
        gateway = await lab.gateway(a, b)
        a.set_fault("reset", after_tokens=20, count=1)
        resumed, uncut = await gateway.post(CHAT, body), await gateway.post(CHAT, body)
        assert gateway.verdicts(0) == [("a", "broken"), ("b", "ok")]
        return [hear(reply.text).usage["completion_tokens"] for reply in (resumed, uncut)]

    resumed, uncut = run(scenario)
    assert resumed == uncut
