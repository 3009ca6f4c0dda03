from backstay.engines import ollama
from backstay.records.engine import Load, ServedModel
from tests.engines.fetching import Canned


async def test_a_loaded_model_has_its_real_context_and_the_others_their_trained_one():
    pulled = [
        {"name": "a:latest", "details": {"context_length": 131072}},
        {"name": "b:8b", "details": {"context_length": 32768}},
        {"name": "org/c:latest"},
    ]
    loaded = [{"name": "a:latest", "context_length": 4096}, {"name": "removed:latest"}]
    fetch = Canned({"/api/tags": {"models": pulled}, "/api/ps": {"models": loaded}})
    assert (await ollama.describe(fetch)).models == (
        ServedModel("a:latest", 4096, aliases=("a",)),
        ServedModel("b:8b", 32768),
        ServedModel("org/c:latest", aliases=("org/c",)),
    )


async def test_its_load_is_unknown_and_not_zero():
    assert await ollama.poll(Canned({"/api/version": {"version": "0.12.0"}})) == Load()
