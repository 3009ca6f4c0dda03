import json
from pathlib import Path

import pytest
from msgspec import Raw

from backstay.engines import vllm
from backstay.engines.detect import detect
from backstay.engines.dialect import NotReady, Reply
from backstay.records.engine import Description, Load, ServedModel
from tests.engines.fetching import Canned, listing, raw, raw_fields

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "engines"
MODELS = listing({"id": "base", "max_model_len": 2048, "parent": None}, owner="vllm")
TWO_ENGINES = b"""\
# HELP vllm:num_requests_running Number of requests in model execution batches.
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="a} 9 \\" b"} 3.0
vllm:num_requests_running{engine="1",model_name="m"} 4.0
vllm:num_requests_waiting{engine="0"} 1.0
vllm:num_requests_waiting{engine="1"} 1e1 1700000000000
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
"""


async def kv_tokens(*label_sets):
    text = "".join(f"vllm:cache_config_info{{{labels}}} 1.0\n" for labels in label_sets)
    described = await vllm.describe(Canned({"/v1/models": MODELS, "/metrics": text.encode()}))
    return described.kv_tokens


async def test_one_request_gives_the_load_of_all_data_parallel_engines():
    fetch = Canned({"/metrics": TWO_ENGINES})
    assert await vllm.poll(fetch) == Load(running=7, waiting=11, kv_use=0.5)
    assert fetch.asked == ["/metrics"]


async def test_the_former_name_of_kv_use_is_read():
    text = b"vllm:num_requests_running 1\r\nvllm:gpu_cache_usage_perc 0.5"
    assert await vllm.poll(Canned({"/metrics": text})) == Load(1, None, 0.5)


@pytest.mark.parametrize("value", [b"NaN", b"+Inf", b"-1", b"1e300", b"many"])
async def test_one_unreadable_engine_makes_the_sum_unknown(value):
    text = TWO_ENGINES.replace(b"4.0", value)
    assert await vllm.poll(Canned({"/metrics": text})) == Load(None, 11, 0.5)


@pytest.mark.parametrize("metrics", [b"process_open_fds 9\n", Reply(404, b""), Reply(500, b"")])
async def test_without_metrics_health_gives_readiness(metrics):
    assert await vllm.poll(Canned({"/metrics": metrics, "/health": b""})) == Load()
    with pytest.raises(NotReady, match="/health answered 503"):
        await vllm.poll(Canned({"/metrics": metrics, "/health": Reply(503, b"")}))


@pytest.mark.parametrize(("state", "asleep"), [(b"awake", True), (b"discard_all", False)])
async def test_a_sleeping_engine_is_not_ready(state, asleep):
    fetch = Canned(
        {"/metrics": TWO_ENGINES + b'vllm:engine_sleep_state{sleep_state="%b"} 0' % state}
    )
    if asleep:
        with pytest.raises(NotReady, match="wake_up"):
            await vllm.poll(fetch)
    else:
        assert (await vllm.poll(fetch)).running == 7


async def test_an_adapter_has_its_parents_context():
    models = listing(
        {"id": "sql", "parent": "base", "max_model_len": None}, *MODELS["data"], owner="vllm"
    )
    assert await vllm.describe(Canned({"/v1/models": models})) == Description(
        (ServedModel("sql", 2048, parent="base"), ServedModel("base", 2048))
    )


async def test_kv_tokens_are_summed_but_blocks_are_already_a_sum():
    blocks = 'hash_block_size="4",block_size="16",num_gpu_blocks="1000"'
    assert await kv_tokens(blocks, blocks) == 16_000
    assert await kv_tokens(*[f'{blocks},kv_cache_size_tokens="5000"'] * 2) == 10_000
    assert await kv_tokens(f'{blocks},kv_cache_size_tokens="None"') == 16_000


@pytest.mark.parametrize("blocks", ["1", "0", "None"])
async def test_an_encoder_has_no_kv_limit(blocks):
    assert await kv_tokens(f'block_size="16",num_gpu_blocks="{blocks}"') is None


async def test_a_chat_is_counted_with_what_its_template_sees():
    fetch = Canned({"/tokenize": {"count": 9, "tokens": []}})
    fields = raw_fields(
        model="an-alias",
        stream=True,
        messages=[
            {"role": "assistant", "content": '"reasoning_content":"', "reasoning_content": ""}
        ],
        tools=[{"type": "function"}],
        add_generation_prompt=False,
        chat_template_kwargs={"mood": "glad"},
        documents=[{"text": "d"}],
        reasoning_effort="none",
    )
    assert await vllm.count_chat(fetch, "base", fields) == 9
    assert json.loads(fetch.sent[0]) == {
        "model": "base",
        "messages": [{"role": "assistant", "content": '"reasoning_content":"', "reasoning": ""}],
        "tools": [{"type": "function"}],
        "add_generation_prompt": False,
        "chat_template_kwargs": {
            "mood": "glad",
            "documents": [{"text": "d"}],
            "reasoning_effort": "none",
            "enable_thinking": False,
        },
    }


async def test_template_variables_of_the_wrong_shape_give_no_count():
    fetch = Canned({"/tokenize": {"count": 9}})
    assert await vllm.count_chat(fetch, "m", raw_fields(chat_template_kwargs=[1])) is None


async def test_a_prompts_own_bytes_go_up_undecoded():
    fetch = Canned({"/tokenize": {"count": 2}})
    assert await vllm.count_text(fetch, "m", Raw(rb'"\ud800 \u0041"')) == 2
    assert fetch.sent == [rb'{"model":"m","prompt":"\ud800 \u0041"}']


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the recorded engine replies are not here")
async def test_recorded_replies_of_a_real_engine_are_read():
    files = {"/v1/models": "models", "/metrics": "metrics", "/tokenize": "tokenize"}
    fetch = Canned(
        {
            path: (SAMPLES / f"vllm_{name}.txt").read_bytes().split(b"\n\n", 1)[-1]
            for path, name in files.items()
        }
    )
    assert await detect(fetch) == "vllm"
    assert await vllm.describe(fetch) == Description((ServedModel("smol", 2048),), None, 23296)
    assert await vllm.poll(fetch) == Load(0, 0, 0.0, 94, 94, 195, 0)
    assert await vllm.count_text(fetch, "smol", raw("Hi")) == 31
