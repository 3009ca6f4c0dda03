import json

from tests.runtime.test_operations import pair, run, used
from tests.support.serve import serve


def test_a_rollback_outlasts_a_reload_a_drain_and_a_restart_until_it_is_undone(engine, tmp_path):
    path, (old, new) = tmp_path / "backstay.yaml", pair(engine)["replicas"]
    replicas = [old | {"version": "v1", "zone": "x"}, new | {"version": "v2", "zone": "y"}]
    versions = [{"name": "v1", "weight": 0}, {"name": "v2", "weight": 1}]
    path.write_text(json.dumps({"replicas": replicas, "models": {"m": {"versions": versions}}}))
    with serve(path, state=tmp_path / "state") as served:
        assert used(served) == {"a2"}
        assert run(served, "rollback").stdout == "'m' is rolled back to 'v1'.\n"
        assert run(served, "reload").returncode == run(served, "undrain", "a1").returncode == 0
        assert used(served) == {"a1"}
    with serve(path, state=tmp_path / "state") as served:
        assert used(served) == {"a1"}
        shown, metrics = run(served, "status").stdout, served.metrics()
        assert all(words in shown for words in ("m is rolled back to v1", "v1 (earlier)", "zone y"))
        assert 'backstay_model_rolled_back{model="m"} 1' in metrics
        assert 'backstay_version_share_ratio{model="m",version="v2"} 0' in metrics
        assert 'backstay_domain_lost{domain="x",kind="zone"} 0' in metrics
        refused = run(served, "rollback", "m", "--to", "v0")
        assert (refused.returncode, "they have v1, v2" in refused.stderr) == (2, True)
        undone = json.loads(run(served, "rollback", "--undo", "--json").stdout)
        assert (undone["ok"], undone["rolled_back_to"]) == (True, None)
        assert used(served) == {"a2"}
