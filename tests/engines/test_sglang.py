import json

import pytest

from backstay.engines import sglang
from backstay.engines.dialect import NotReady, Reply
from backstay.records.engine import Description, Load, ServedModel
from tests.engines.fetching import Canned, listing, raw_fields

MODELS = listing({"id": "base", "max_model_len": 2048}, owner="sglang")
RANK = {
    "num_running_reqs": 3,
    "num_waiting_reqs": 1,
    "token_usage": 0.5,
    "max_running_requests": 8,
    "max_total_num_tokens": 5000,
}
METRICS = b"""\
sglang:num_running_reqs{dp_rank="0",tp_rank="0",priority=""} 3.0
sglang:num_running_reqs{dp_rank="0",tp_rank="1",priority=""} 3.0
sglang:num_running_reqs{dp_rank="0",tp_rank="0",priority="5"} 7.0
sglang:num_running_reqs{dp_rank="1",tp_rank="2",priority=""} 4.0
sglang:num_queue_reqs{tp_rank="0",pp_rank="0"} 2.0
sglang:num_queue_reqs{tp_rank="1",pp_rank="0"} 0.0
sglang:token_usage{tp_rank="0"} NaN
sglang:max_total_num_tokens{dp_rank="0",tp_rank="0"} 5000.0
sglang:max_total_num_tokens{dp_rank="0",tp_rank="1"} 5000.0
sglang:max_total_num_tokens{dp_rank="1",tp_rank="2"} 5000.0
"""


async def test_load_and_capacity_are_summed_over_ranks_with_no_metrics():
    fetch = Canned({"/ready": b"", "/v1/models": MODELS, "/v1/loads": {"loads": [RANK, RANK]}})
    assert await sglang.poll(fetch) == Load(6, 2, 0.5)
    assert await sglang.describe(fetch) == Description((ServedModel("base", 2048),), 16, 10_000)


async def test_an_older_version_is_read_from_metrics_with_each_request_counted_once():
    fetch = Canned({"/v1/models": MODELS, "/metrics": METRICS})
    assert await sglang.poll(fetch) == Load(7, 2, None)
    assert (await sglang.describe(fetch)).kv_tokens == 10_000
    assert not any(path.startswith("/health") for path in fetch.asked)


async def test_it_is_loading_until_ready_says_otherwise():
    with pytest.raises(NotReady) as caught:
        await sglang.poll(Canned({"/ready": Reply(503, b""), "/metrics": METRICS}))
    assert caught.value.loading


async def test_a_late_reading_leaves_it_ready():
    assert await sglang.poll(Canned({"/ready": b"", "/v1/loads": TimeoutError()})) == Load()


async def test_an_adapter_has_the_name_that_selects_it():
    models = listing(*MODELS["data"], {"id": "sql", "parent": "base"}, owner="sglang")
    described = await sglang.describe(Canned({"/v1/models": models}))
    assert described.models[1] == ServedModel("base:sql", 2048, parent="base")


async def test_a_chat_is_counted_without_the_field_that_a_chat_ignores():
    fetch = Canned({"/tokenize": {"count": 5}})
    kept = {"messages": [], "tools": [], "tool_choice": "none", "chat_template_kwargs": {"a": 1}}
    assert await sglang.count_chat(fetch, "m", raw_fields(add_generation_prompt=False, **kept)) == 5
    assert json.loads(fetch.sent[0]) == {"model": "m", **kept}
