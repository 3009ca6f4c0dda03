import json
import subprocess
import sys


def check(config, *flags):
    command = [sys.executable, "-m", "backstay", "check", "-", *flags]
    return subprocess.run(command, input=config, capture_output=True, text=True, timeout=60)


def test_a_valid_file_is_summarised_and_its_names_stay_text():
    done = check("replicas: [{url: 'http://a', name: '[/red]:smile:'}]")
    assert done.returncode == 0
    assert "[/red]:smile:" in done.stdout
    assert "warning: replicas: there is one replica" in done.stdout


def test_strict_fails_only_on_a_warning():
    weak = check("replicas: [http://a]", "--strict", "--json")
    report = json.loads(weak.stdout)
    assert (weak.returncode, report["valid"], len(report["warnings"])) == (1, True, 1)
    assert check("replicas: [http://a, http://b]", "--strict").returncode == 0


def test_a_bad_file_exits_2_and_tells_both_people_and_scripts():
    done = check("replicas: [http://a]\nlimit: {}", "--json")
    error = "<stdin>:2: limit: unknown key; did you mean limits?"
    assert (done.returncode, done.stderr) == (2, f"backstay: {error}\n")
    assert json.loads(done.stdout) == {"valid": False, "errors": [error], "warnings": []}
