import contextlib
import json
import signal
import subprocess

import httpx

from tests.support.serve import BACKSTAY, PATIENCE_S, has_exited, serve, wait_until


def command(served, *words):
    return [*BACKSTAY, *words, "--state", served.state]


def run(served, *words):
    return subprocess.run(command(served, *words), capture_output=True, text=True)


@contextlib.contextmanager
def chat(served, text="hi"):
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": text}]}
    url = served.url + "/v1/chat/completions"
    with httpx.stream("POST", url, json=body, timeout=PATIENCE_S, trust_env=False) as reply:
        yield reply


def used(served):
    names = set()
    for _ in range(4):
        with chat(served) as reply:
            reply.read()
            names.add(reply.headers.get("x-backstay-replica"))
    return names - {None}


def pair(engine):
    replica = engine.config["replicas"][0]
    return {
        "replicas": [
            replica,
            replica | {"name": "a2", "url": replica["url"].replace("127.0.0.1", "localhost")},
        ]
    }


def test_drain_waits_for_a_stream_and_undrain_brings_the_replica_back(engine):
    with serve(pair(engine)) as served, chat(served, "hold") as held:
        name = held.headers["x-backstay-replica"]
        (other,) = {"a1", "a2"} - {name}
        route = f"{served.admin_url}/api/drain?replica={name}"
        assert httpx.post(route, trust_env=False).status_code == 401
        late = run(served, "drain", name, "--timeout", "100ms", "--json")
        assert (late.returncode, json.loads(late.stdout)["requests_in_flight"]) == (1, 1)
        assert used(served) == {other}
        assert f'excluded{{replica="{name}",source="drain"}} 1' in served.metrics()
        assert f"{name} is excluded (drain): drained by" in run(served, "status").stdout
        for refused, why in ((other, "last replica that serves 'm'"), ("x/y", "no replica is")):
            result = run(served, "drain", refused)
            assert (result.returncode, why in result.stderr) == (2, True)
        with subprocess.Popen(command(served, "drain", name)) as waiting:
            engine.gate.set()
            assert b"[DONE]" in held.read()
        assert waiting.returncode == 0
        assert run(served, "drain", other, "--force").returncode == 0
        assert run(served, "undrain", name).returncode == 0
        assert used(served) == {name}


def test_a_drain_outlasts_a_restart_of_each_process_and_of_serve(engine, tmp_path):
    with serve(pair(engine), state=tmp_path) as served:
        assert run(served, "drain", "a1").returncode == 0
        for child in (served.child("control"), served.child("gateway")):
            child.kill()
            wait_until(lambda child=child: has_exited(child))
        assert used(served) <= {"a2"}  # the first of these waits in the port for the new gateway
        assert wait_until(lambda: used(served)) == {"a2"}
    with serve(pair(engine), state=tmp_path) as served:
        assert used(served) == {"a2"}
        assert run(served, "undrain", "a1").returncode == 0
        assert used(served) == {"a1", "a2"}


def test_a_reload_keeps_a_stream_refuses_a_bad_file_and_reaches_restarted_children(
    engine, tmp_path
):
    path, replica = tmp_path / "backstay.yaml", engine.config["replicas"][0]

    def write(name, **more):
        path.write_text(json.dumps({"replicas": [replica | {"name": name}], **more}))

    def status_for(host):
        url = served.admin_url + "/healthz"
        return httpx.get(
            url, headers={"host": host}, timeout=PATIENCE_S, trust_env=False
        ).status_code

    write("a1")
    with serve(path) as served:
        with chat(served, "hold") as held:
            write("a2")
            assert httpx.post(served.admin_url + "/api/reload", trust_env=False).status_code == 401
            report = json.loads(run(served, "reload", "--json").stdout)
            assert report["changes"] == ["replicas.a1 removed", "replicas.a2 added"]
            assert used(served) == {"a2"}
            engine.gate.set()
            assert b"[DONE]" in held.read()

        assert status_for("ops.example") == 403
        write("a3", allowed_hosts=["ops.example"])
        served.process.send_signal(signal.SIGHUP)
        wait_until(lambda: used(served) == {"a3"} and status_for("ops.example") == 200)

        lanes = [{"name": "short", "max_input_tokens": 99}, {"name": "long"}]
        for bad, why in (({"limit": 1}, "backstay.yaml:1"), ({"lanes": lanes}, "number of lanes")):
            write("a4", **bad)
            result = run(served, "reload")
            assert result.returncode == 2
            assert why in result.stderr
            assert "old config is still in use" in result.stderr

        for child in (served.child("control"), served.child("gateway")):
            child.kill()
            wait_until(lambda child=child: has_exited(child))
        assert wait_until(lambda: used(served)) == {"a3"}
        assert status_for("ops.example") == 200
        write("a5")
        assert run(served, "reload").returncode == 0
        assert used(served) == {"a5"}
        assert "Traceback" not in served.log
