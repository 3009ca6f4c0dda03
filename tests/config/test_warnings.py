from pathlib import Path

import pytest

from backstay.config.load import load_file
from backstay.config.warnings import weak_settings

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO = "replicas: [http://a, http://b]\n"
KEY = "Zq81xVu4hT0pLm27aa"
TENANT = f"tenants: {{t: {{keys: {KEY}}}}}\n"


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("replicas: [http://a]", "one replica"),
        (TWO + "retry: {attempts: 1}", "never tried on another"),
        (TWO + "tenants: {t: {keys: abc}}", "tenants.t.keys[0]: under 16"),
        (TWO + TENANT + f"admin: {{token: {KEY}}}", "a tenant has it"),
        (TWO + TENANT + "listen: 0.0.0.0:80", "plain HTTP"),
        (TWO + "listen: 0.0.0.0:80\nallow_unauthenticated: true", "can use the models"),
        (TWO + "admin: {listen: '0.0.0.0:81', allow_unauthenticated: true}", "can read"),
        (TWO + "cors: {origins: '*'}", "any web page"),
        ("replicas: [http://a, {url: 'https://b', tls: {verify: false}}]", "pose as b"),
        ("replicas: [http://a, {url: 'http://b', api_key: k}]", "api_key of b"),
        (TWO + "lanes: [{name: a, observe: true}]", "lanes[0].observe"),
        (TWO + "limits: {max_input_tokens: 9, max_batch_tokens: 8}", "8 is below"),
        (TWO + "limits: {global_concurrency: 4, per_user_concurrency: 4}", "all 4 places"),
        (
            TWO + "limits: {max_input_tokens: 9}\nlanes: [{name: a, max_input_tokens: 8}]",
            "9 is never reached",
        ),
        (
            TWO + "limits: {max_input_tokens: 8}\n"
            "lanes: [{name: b}, {name: a, max_input_tokens: 8}]",
            "no prompt reaches b",
        ),
        (TWO + "limits: {global_concurrency: 4}\nlanes: [{name: a, concurrency: 5}]", "up to 5"),
        (TWO + "limits: {request_timeout: 5}\nlanes: [{name: a, timeout: 6}]", "(6s) is never"),
        (
            "replicas: [http://a, http://b, {url: 'http://c', pool: x}]\n"
            "lanes: [{name: a, pool: default}]",
            "no lane uses the pool x",
        ),
        (
            "replicas: [http://a, http://b, {url: 'http://c', pool: x}]\n"
            "lanes: [{name: a, max_input_tokens: 1}, {name: b, pool: x}]",
            "b has one replica",
        ),
    ],
)
def test_each_weak_setting_gets_one_warning(load, text, phrase):
    (warning,) = weak_settings(load(text))
    assert phrase in warning
    assert KEY not in warning


def test_a_limit_that_is_only_observed_hides_no_lane(load):
    text = TWO + "limits: {max_input_tokens: 8, observe: max_input_tokens}\n"
    (warning,) = weak_settings(load(text + "lanes: [{name: b}, {name: a, max_input_tokens: 8}]"))
    assert warning.startswith("limits.observe")


def test_only_a_key_written_out_in_the_file_counts_as_plain_text(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    path = tmp_path / "c.yaml"
    path.write_text(TWO + f"tenants: {{t: {{keys: ['${{KEY}}', 'sha256:{'0' * 64}', {KEY}x]}}}}")
    (warning,) = weak_settings(*load_file(path))
    assert warning.startswith("tenants.t.keys[2]: in the file as plain text")


@pytest.mark.parametrize("name", ["domains.yaml", "isolation.yaml", "tenants.yaml"])
def test_the_examples_have_no_weak_setting(name, monkeypatch):
    monkeypatch.setenv("CHAT_KEY", KEY + "1")
    monkeypatch.setenv("BATCH_KEY", KEY + "2")
    assert weak_settings(*load_file(EXAMPLES / name)) == []


def test_a_read_token_that_is_short_or_is_the_admin_token_is_warned_of(load):
    warnings = "\n".join(weak_settings(load(TWO + "admin: {token: abc, read_token: abc}")))
    assert "admin.read_token: it is the admin token" in warnings
    assert "admin.read_token: under" in warnings
