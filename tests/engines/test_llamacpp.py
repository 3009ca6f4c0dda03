import json

import pytest

from backstay.engines import llamacpp
from backstay.engines.dialect import NotReady, Reply
from backstay.records.engine import Description, Load, ServedModel
from tests.engines.fetching import Canned, listing, raw, raw_fields

PROPS = {"total_slots": 2, "default_generation_settings": {"n_ctx": 1000}}
MODELS = listing({"id": "smol", "aliases": ["smol", "tiny"]}, owner="llamacpp")
SLOTS = [{"is_processing": True}, {"is_processing": False}]


@pytest.mark.parametrize(("slots", "kv_tokens"), [(1, 1000), (2, 2000), (4, 1000), (8, 8000)])
async def test_only_the_default_four_slots_are_taken_to_share_a_context(slots, kv_tokens):
    fetch = Canned({"/props": PROPS | {"total_slots": slots}, "/v1/models": MODELS})
    model = ServedModel("smol", 1000, aliases=("tiny",))
    assert await llamacpp.describe(fetch) == Description((model,), slots, kv_tokens)


async def test_a_refusal_of_metrics_falls_back_to_slots():
    fetch = Canned({"/props": PROPS, "/metrics": Reply(501, b""), "/slots": SLOTS})
    assert await llamacpp.poll(fetch) == Load(running=1)


async def test_routes_that_are_switched_off_are_not_asked():
    fetch = Canned({"/props": PROPS | {"endpoint_metrics": False, "endpoint_slots": False}})
    assert await llamacpp.poll(fetch) == Load()
    assert fetch.asked == ["/props"]


async def test_a_reading_held_up_by_a_prefill_leaves_it_ready():
    assert await llamacpp.poll(Canned({"/props": PROPS, "/metrics": TimeoutError()})) == Load()


async def test_a_router_that_loads_nothing_itself_serves_only_what_is_loaded():
    cards = [{"id": s, "status": {"value": s}} for s in ("unloaded", "loaded", "sleeping")]
    props = {"role": "router", "models_autoload": False}
    fetch = Canned({"/props": props, "/v1/models": listing(*cards, owner="llamacpp")})
    assert [m.name for m in (await llamacpp.describe(fetch)).models] == ["loaded", "sleeping"]
    fetch.routes["/v1/models"] = listing(cards[0], owner="llamacpp")
    with pytest.raises(NotReady, match="load one"):
        await llamacpp.describe(fetch)


async def test_a_chat_is_rendered_and_then_counted_with_its_leading_token():
    fetch = Canned({"/apply-template": {"prompt": "<u>Hi"}, "/tokenize": {"tokens": [1, 20, 3]}})
    assert await llamacpp.count_chat(fetch, "m", raw_fields(messages=[], stream=True)) == 3
    assert [json.loads(body) for body in fetch.sent] == [
        {"model": "m", "messages": []},
        {"model": "m", "content": "<u>Hi", "add_special": True},
    ]


@pytest.mark.parametrize("prompt", ["See <__media_x1__>", None, 7])
async def test_a_rendering_with_a_picture_or_no_text_gives_no_count(prompt):
    fetch = Canned({"/apply-template": {"prompt": prompt}, "/tokenize": {"tokens": [1]}})
    assert await llamacpp.count_chat(fetch, "m", raw_fields(messages=[])) is None


@pytest.mark.parametrize(
    ("tokens", "count"),
    [(b"[]", 0), (b"[ ]", 0), (b"[7]", 1), (b"[\n 7,\n 80\n]", 2)]
    + [(other, None) for other in (b"null", b"12", b'"[1,2]"', b"[[1,2]]", b'[{"id":1,"a":2}]')],
)
async def test_only_a_flat_list_of_ids_is_counted(tokens, count):
    fetch = Canned({"/tokenize": b'{"tokens": %b }' % tokens})
    assert await llamacpp.count_text(fetch, "m", raw("x")) == count
