import asyncio
import json
import shutil
import subprocess
import time

import pytest
import typer
from typer.testing import CliRunner

from backstay.cli import feedback
from backstay.ledger import case_format
from backstay.records.problem import Problem
from backstay.records.pseudonym import pseudonym
from backstay.storage.state import StateFolder
from tests.support.feedback import case, on_disk, report
from tests.support.ledger import ended, filled
from tests.support.scripted import completion

app = typer.Typer()
feedback.register(app)


def run(*words, stdin=None):
    return CliRunner().invoke(app, ["feedback", *map(str, words)], stdin, catch_exceptions=False)


@pytest.fixture
def ids(tmp_path, monkeypatch):
    """The worked example, in the default state folder."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "backstay-state").mkdir()
    user, now = pseudonym(StateFolder(folder).secret(), "acme", "ada"), time.time()
    requests = [ended(now - 100 + n, user=user * (n < 3), version="[b]\x1b") for n in range(100)]
    database = filled(folder, requests)
    for n, request in enumerate(requests[:10]):
        report(database, request, "wrong_source" if n < 8 else "unsafe", now=now)
    database.close()
    return [request.id for request in requests[:10]]


def test_the_shares_are_named_for_what_they_are_and_never_an_error_rate(ids):
    text, as_json = run().stdout, run("list", "--json", "--limit", 4).stdout
    assert "Of 100 requests in the last 7 days, 10 got a report (10%)." in text
    words = " ".join(text.split())
    assert "Share of reports Share of requests reported" in words
    assert "wrong_source 8 80% 8%" in words
    assert all(id in text for id in ids) and r"[b]\x1b" in text
    assert "error" not in (text + as_json).lower() and "rate" not in (text + as_json).lower()
    assert (len(json.loads(as_json)["reports"]), json.loads(as_json)["more"]) == (4, 6)


def test_rejecting_is_all_or_none_and_forgetting_takes_one_users_reports(ids, tmp_path):
    with pytest.raises(Problem, match="no report on 'nope'"):
        run("reject", ids[8], "nope")
    assert run("reject", ids[9]).stdout == "Reports rejected: 1\n"
    assert run("forget", "ada", "--tenant", "acme").stdout == "Reports erased: 3\n"
    assert [own["request_id"] for own in json.loads(run("--json").stdout)["reports"]] == ids[3:9]
    assert ids[9] in run("--all").stdout
    (tmp_path / "backstay-state/secret").unlink()
    with pytest.raises(Problem, match="lost its secret"):
        run("forget", "ada", "--tenant", "acme")


def test_a_command_erases_what_has_expired_while_serve_was_down(tmp_path):
    database, request = filled(tmp_path), ended(0)
    report(database, request, now=time.time() - 7 * 86400)
    database.close()
    assert "No report is waiting" in run("--state", tmp_path).stdout
    assert request.id.encode() not in on_disk(tmp_path)


def test_a_case_is_written_listed_exported_removed_and_imported(ids):
    history = json.dumps([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "?"}])
    flags = ["--reason", "Wrong city", "--must-hold", "Paris", "--name", "city"]
    with pytest.raises(Problem, match="stores no prompt"):
        run("write", ids[0], *flags)
    with pytest.raises(Problem, match="the case"):
        run("write", ids[0], *flags, "--prompt", "\udc80")
    run("write", ids[0], *flags, "--messages", "-", "--prompt", "Where?", stdin=history)
    assert "Wrong city" in run("cases").stdout and ids[0] not in run().stdout
    exported = run("export").stdout
    said = [message["content"] for message in json.loads(exported)["cases"][0]["messages"]]
    assert said == ["Hi", "?", "Where?"]
    run("remove", "city")
    assert json.loads(run("cases", "--json").stdout) == []
    run("import", "-", stdin=exported)
    assert run("export").stdout == exported


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--state", "elsewhere", "cases"], "after the command"),
        (["cases", "--state", "elsewhere"], "no ledger in elsewhere"),
        (["run"], "say where"),
        (["run", "--version", "v2"], "needs --config"),
        (["run", "--replica", "http://u:p@a.invalid"], "pass --api-key"),
        (["run", "--replica", "http://a.invalid", "--timeout", "soon"], "--timeout"),
    ],
)
def test_bad_usage_names_its_mend(words, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Problem, match=said):
        run(*words)


async def test_the_gate_exits_0_only_with_cases_that_pass(lab, ids):
    engine = await lab.scripted(lambda exchange: exchange.reply(completion("Paris")), models=["m"])

    async def gate():
        return await asyncio.to_thread(run, "run", "--replica", engine.url, "--api-key", "k")

    empty = await gate()
    assert empty.exit_code == 1 and "there are no cases" in empty.stdout
    flags = ["--reason", "Wrong city", "--prompt", "Where?"]
    run("write", ids[0], *flags, "--must-hold", "Paris")
    assert (await gate()).exit_code == 0
    assert engine.seen[0].headers["authorization"] == "Bearer k"
    assert (engine.seen[0].json["model"], engine.seen[0].json["temperature"]) == ("m", 0)
    run("write", ids[1], *flags, "--must-not-hold", "Paris")
    failed = await gate()
    assert failed.exit_code == 1 and "1 passed, 1 failed" in failed.stdout


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl for a certificate")
async def test_the_gate_uses_the_key_and_tls_of_the_configs_replica(lab, tmp_path):
    cert, key, file, config = (tmp_path / n for n in ("c.pem", "k.pem", "cases.json", "b.yaml"))
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*words.split(), *names], check=True, capture_output=True)
    sim = await lab.sim(tls=(cert, key), api_key="engine-key")
    own = {"url": sim.url, "name": "a1", "version": "v2", "api_key": "engine-key"}
    config.write_text(json.dumps({"replicas": [own | {"tls": {"ca": "c.pem"}}]}))
    file.write_bytes(case_format.dumps([case(must_hold=[], must_not_hold=["0451"])]))
    for target in (["--version", "v2"], ["--replica", "a1"], ["--replica", sim.url]):
        ran = await asyncio.to_thread(run, "run", "--cases", file, "--config", config, *target)
        assert ran.exit_code == 0, ran.stdout
    bare = await asyncio.to_thread(run, "run", "--cases", file, "--replica", sim.url)
    assert bare.exit_code == 1 and "not trusted" in bare.stdout


def test_forgetting_says_so_when_nothing_matched(ids):
    assert "check both names" in run("forget", "ada", "--tenant", "acmee").stderr
