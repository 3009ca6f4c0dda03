import socket

import pytest

from backstay.config.schema import Config, Replica
from backstay.console.release_gate import choose_replicas, run_cases
from backstay.records.problem import Problem
from tests.support.feedback import case
from tests.support.llamacpp import llama_server
from tests.support.scripted import completion


@pytest.fixture
def replica(lab):
    async def replica(name, answer="Paris", status=200, models=("sim",), **fields):
        body = completion(answer) if isinstance(answer, str) else answer
        engine = await lab.scripted(body and (lambda e: e.reply(body, status)), models=models)
        return Replica(url=engine.url, name=name, **fields)

    return replica


async def test_every_replica_must_pass_every_case(replica):
    good, bad = await replica("good"), await replica("bad", "Lyon")
    assert (await run_cases([case()], [good])).ok
    ran = await run_cases([case()], [good, bad])
    assert (ran.ok, ran.passed, ran.failed) == (False, 1, 1)
    assert (ran.results[0].faults, ran.results[0].answer) == (["it lacks 'Paris'"], "Lyon")


async def test_no_cases_is_no_pass(replica):
    chosen = [await replica("a")]
    assert not (await run_cases([], chosen)).ok
    assert not (await run_cases([case(model="sim")], chosen, model="other")).ok
    assert not (await run_cases([case()], [])).ok


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (completion("Paris"), 500),
        (completion("Paris", finish="abort"), 200),
        (completion(None), 200),
        ({"choices": []}, 200),
        (b"<html>", 200),
        (None, 200),  # it never answers
    ],
)
async def test_an_engine_that_gives_no_answer_passes_nothing(replica, answer, status):
    barring = case(must_hold=[], must_not_hold=["Lyon"])
    chosen = [await replica("a", answer, status)]
    ran = await run_cases([barring], chosen, timeout_s=30 if answer else 0.05)
    assert (ran.ok, ran.passed, ran.failed) == (False, 0, 1)


async def test_one_unreachable_replica_fails_the_gate(replica):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        down = Replica(url=f"http://127.0.0.1:{deaf.getsockname()[1]}", name="down")
        ran = await run_cases([case()], [await replica("up"), down])
    assert (ran.ok, ran.passed) == (False, 1)
    assert ran.problems == ["down did not finish its cases: connection refused"]


async def test_a_case_runs_on_its_own_model_and_is_never_left_out_in_silence(replica):
    chosen = [await replica(name, models=[name], version="v2") for name in ("m", "n")]
    both = [case("one", model="m"), case("two", model="gone")]
    assert not (await run_cases(both, chosen, version="v2")).ok
    ran = await run_cases(both, chosen, version="v2", model="m")
    assert (ran.ok, ran.skipped) == (True, ["n"])
    assert not (await run_cases(both, chosen, model="m")).ok  # `n` was asked for by name
    assert (await run_cases(both, chosen[1:], served_as="n")).passed == 2


def test_replicas_are_chosen_by_name_or_version():
    versions = {"a": "v1", "b": "v2", "c": "v2"}
    config = Config(
        replicas=[
            {"url": f"http://{n}.invalid", "name": n, "version": v} for n, v in versions.items()
        ]
    )
    assert [own.name for own in choose_replicas(config, [], "v2")] == ["b", "c"]
    assert [own.name for own in choose_replicas(config, ["a"], None)] == ["a"]
    with pytest.raises(Problem, match="it has v1, v2"):
        choose_replicas(config, ["a"], "v3")
    with pytest.raises(Problem, match="it has a, b, c"):
        choose_replicas(config, ["d"], None)


@pytest.mark.real
async def test_cases_pass_and_fail_on_llama_cpp():
    cases = [case("france", max_tokens=12), case("peru", must_hold=["Lima"], max_tokens=12)]
    with llama_server("--api-key", "k") as server:
        ran = await run_cases(cases, [Replica(url=server.url, api_key="k")])
        keyless = await run_cases(cases, [Replica(url=server.url)])
    assert [own.passed for own in ran.results] == [True, False] and not ran.ok
    assert "Paris" in ran.results[1].answer
    assert (keyless.ok, keyless.passed) == (False, 0)
