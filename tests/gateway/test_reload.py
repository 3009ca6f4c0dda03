import asyncio
import random
import ssl

import pytest
import trustme

from backstay.config.schema import Config
from backstay.records.advice import Advice, Drain
from backstay.records.problem import Problem
from tests.support.gateway import code, text_of, until
from tests.support.scripted import DONE, delta

KEY = {"x-api-key": "k"}


def at(name, engine, **more):
    return {"name": name, "url": engine.url, **more}


async def reload(gateway, *listed, **config):
    config = Config.model_validate({"poll_interval": 0.05, "replicas": listed, **config})
    await gateway.gateway.reconfigure(config)


def replicas(gateway):
    return {replica.name: list(replica.exclusions) for replica in gateway.status().replicas}


def answer_at_once(exchange):
    exchange.reply()


@pytest.mark.parametrize("name", ["a", "b"])
async def test_a_replaced_replica_finishes_its_stream_while_the_new_one_serves(lab, name):
    old, new = await lab.scripted(), await lab.scripted(answer_at_once)
    gateway = await lab.gateway(old)
    running = gateway.chat(stream=True)
    exchange = await old.next()
    exchange.begin(delta("one "))
    await reload(gateway, at(name, new))
    assert list(replicas(gateway).values()) == [[], ["removed"]]
    assert (await gateway.chat()).status_code == 200
    exchange.end(delta("two", "stop"), DONE)
    assert text_of(await running) == "one two"
    await until(lambda: replicas(gateway) == {name: []})


async def test_what_comes_back_before_its_requests_end_still_counts_them(lab):
    a, b = await lab.scripted(), await lab.scripted()
    tenants = {"t": {"keys": ["k"], "concurrency": 1}}
    gateway = await lab.gateway(a, tenants=tenants)
    running = gateway.chat(headers=KEY)
    exchange = await a.next()
    await reload(gateway, at("b", b), tenants={"u": {"keys": ["other"]}})
    assert code(await gateway.chat(headers=KEY)) == (401, "invalid_api_key")
    await reload(gateway, at("a", a), tenants=tenants)
    assert code(await gateway.chat(headers=KEY)) == (429, "tenant_concurrency")
    assert [(r.name, r.requests_in_flight) for r in gateway.status().replicas] == [("a", 1)]
    exchange.reply()
    assert (await running).status_code == 200


@pytest.mark.parametrize(
    ("own", "limits", "refusal"),
    [
        (lambda n: {"rate": {"per_second": n / 1e4, "burst": n}}, lambda n: {}, "rate_limited"),
        (
            lambda n: {},
            lambda n: {"per_user_rate": {"per_second": n / 1e4, "burst": n}},
            "rate_limited",
        ),
        (
            lambda n: {},
            lambda n: {"per_session_turns": 1, "max_input_tokens": 999 * n},
            "session_turns",
        ),
    ],
)
async def test_what_was_spent_stays_spent(lab, own, limits, refusal):
    def config(n):
        return {"tenants": {"t": {"keys": ["k"], **own(n)}}, "limits": limits(n)}

    engine = await lab.scripted(answer_at_once)
    gateway = await lab.gateway(engine, **config(1))
    headers = KEY | {"x-backstay-user": "ann", "x-backstay-session": "s"}
    assert (await gateway.chat(headers=headers)).status_code == 200
    for n in (1, 5):
        await reload(gateway, at("a", engine), **config(n))
        assert code(await gateway.chat(headers=headers))[1] == refusal
    await reload(gateway, at("a", engine), tenants={"t": {"keys": ["k"]}})
    assert (await gateway.chat(headers=headers)).status_code == 200


async def test_raised_limits_start_a_queued_request(lab):
    engine = await lab.scripted()
    lanes = [{"name": "all", "concurrency": 1}]
    gateway = await lab.gateway(
        engine, each={"max_concurrency": 1}, lanes=lanes, limits={"global_concurrency": 1}
    )
    replies = [gateway.chat(), gateway.chat()]
    await gateway.queued(1)
    await reload(gateway, at("a", engine, max_concurrency=2))
    for exchange in (await engine.next(), await engine.next()):
        exchange.reply()
    assert [(await reply).status_code for reply in replies] == [200, 200]


async def test_models_aliases_keys_and_sizes_apply_to_the_very_next_request(lab):
    engine = await lab.scripted(answer_at_once, models=["sim", "other"])
    gateway = await lab.gateway(engine, limits={"max_body_size": 1000})
    assert (await gateway.chat(model="other")).status_code == 200
    await reload(
        gateway,
        at("a", engine, models=["sim"], api_key="new"),
        models={"sim": {"aliases": ["fast"]}},
        limits={"max_input_tokens": 5000},
    )
    assert (await gateway.chat("word " * 300, model="fast")).status_code == 200
    assert engine.seen[-1].headers["authorization"] == "Bearer new"
    assert code(await gateway.chat(model="other")) == (404, "model_not_found")
    assert code(await gateway.chat("word " * 9000)) == (413, "input_too_long")


async def test_a_tokenizer_is_loaded_when_added_and_forgotten_when_removed(lab, tmp_path):
    engine = await lab.scripted()
    gateway = await lab.gateway(engine)
    await reload(gateway, at("a", engine), models={"sim": {"tokenizer": str(tmp_path)}})
    assert "is not in use" in (await until(lambda: gateway.status().warnings))[0]
    await reload(gateway, at("a", engine))
    assert not gateway.status().warnings


async def test_a_drained_replica_that_leaves_and_returns_is_still_drained(lab):
    a, b = await lab.scripted(), await lab.scripted()
    gateway = await lab.gateway(a, b)
    gateway.gateway.advise(Advice(1, {"a": Drain(0)}))
    await reload(gateway, at("b", b))
    await reload(gateway, at("a", a), at("b", b))
    assert replicas(gateway) == {"a": ["drain"], "b": []}


async def test_a_config_that_cannot_be_applied_changes_nothing(lab):
    engine = await lab.scripted(answer_at_once)
    gateway, tenants = await lab.gateway(engine), {"t": {"keys": ["k"]}}
    lanes = [{"name": "short", "max_input_tokens": 9}, {"name": "long"}]
    with pytest.raises(Problem, match="state, the number of lanes cannot change"):
        await reload(gateway, at("b", engine), tenants=tenants, lanes=lanes, state="elsewhere")
    secure = {"url": engine.url.replace("http", "https"), "tls": {"ca": "absent.pem"}}
    with pytest.raises(Problem, match="tls files"):
        await reload(gateway, at("b", engine), secure, tenants=tenants)
    assert (await gateway.chat()).headers["x-backstay-replica"] == "a"


async def test_a_renewed_certificate_is_used_and_a_broken_one_is_not(lab, tmp_path):
    pem, engine = tmp_path / "server.pem", await lab.scripted()
    tls, renewer, trust = {"cert": pem, "key": pem}, trustme.CA(), ssl.create_default_context()
    renewer.configure_trust(trust)
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    gateway = await lab.gateway(engine, tls=tls)
    renewer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    await reload(gateway, at("a", engine), tls=tls)
    pem.write_text("half a file")
    with pytest.raises(Problem, match="cannot load"):
        await reload(gateway, at("a", engine), tls=tls)
    _, writer = await asyncio.open_connection("127.0.0.1", gateway.port, ssl=trust)
    writer.close()


def random_config(rng, engines):
    def maybe(*values):
        return rng.choice([None, *values])

    def tenant(name):
        return {
            "keys": [name],
            "priority": rng.choice(["high", "low"]),
            "concurrency": maybe(3, 20),
            "rate": maybe({"per_second": 500}),
            "tokens_per_minute": maybe(10**8),
        }

    chosen = rng.sample(engines, rng.randint(1, len(engines)))
    return {
        "replicas": [
            at(
                name,
                e,
                max_concurrency=maybe(2, 3),
                api_key=maybe("x"),
                context_tokens=maybe(10**6),
            )
            for name, e in zip("abc", chosen, strict=False)
        ],
        "tenants": {name: tenant(name) for name in rng.sample("tuv", rng.randint(2, 3))},
        "limits": {
            "max_batch_tokens": maybe(1500, 3000),
            "per_user_concurrency": maybe(6),
            "per_user_rate": maybe({"per_second": 300}, {"per_second": 400}),
            "global_concurrency": maybe(2, 8),
        },
        "lanes": [
            {
                "name": "short",
                "max_input_tokens": rng.choice([100, 500]),
                "queue": rng.randint(2, 9),
            },
            {"name": rng.choice(["long", "rest"]), "concurrency": maybe(1, 3)},
        ],
    }


@pytest.mark.parametrize("seed", range(3))
async def test_random_reloads_under_load_drop_nothing_and_leak_nothing(lab, seed):
    rng, loop = random.Random(seed), asyncio.get_running_loop()

    def answer(exchange):
        def finish():
            if not exchange.closed.is_set():
                exchange.end(delta("b", "stop"), DONE)

        exchange.begin(delta("a"))
        loop.call_later(0.03, finish)

    engines = [await lab.scripted(answer) for _ in range(3)]
    config = random_config(rng, engines)
    gateway = await lab.gateway(*config.pop("replicas"), **config)
    replies = []
    for _ in range(200):
        reply = gateway.chat(
            "word " * rng.choice([1, 1, 1, 150, 1000, 20_000]),
            headers={"x-api-key": rng.choice("tuv")},
            user=rng.choice(["ann", "bob", None]),
            stream=True,
        )
        if rng.random() < 0.1:
            loop.call_later(0.005 + rng.random() * 0.05, reply.cancel)
        replies.append(reply)
        await asyncio.sleep(rng.random() * 0.01)
        if rng.random() < 0.2:
            config = random_config(rng, engines)
            await reload(gateway, **config)
    results = await asyncio.gather(*replies, return_exceptions=True)
    await gateway.client.aclose()
    await gateway.settled()
    answered = [result for result in results if not isinstance(result, asyncio.CancelledError)]
    assert {text_of(reply) for reply in answered if reply.status_code == 200} == {"ab"}
    refusals = {code(reply)[1] for reply in answered if reply.status_code != 200}
    assert refusals <= {
        *("invalid_api_key", "queue_full", "overloaded", "rate_limited"),
        *("tenant_concurrency", "user_concurrency"),
    }
    await until(lambda: list(replicas(gateway)) == [r["name"] for r in config["replicas"]])
    await until(lambda: {t.name for t in gateway.status().tenants} == set(config["tenants"]))
