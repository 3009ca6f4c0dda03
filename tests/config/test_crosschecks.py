import hashlib

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

ONE = "replicas: [http://a]\n"
POOLS = "replicas: [{url: 'http://a', pool: x}, {url: 'http://b', pool: y}]\n"
PLACED = (
    "replicas: [{url: 'http://a', version: 1.10, zone: z, region: eu},"
    " {url: 'http://b', zone: z, region: us}]\n"
)
VERSIONS = PLACED + "models:\n  m:\n    versions:\n"
DIGEST = hashlib.sha256(b"k").hexdigest()


@pytest.mark.parametrize(
    ("text", "start", "phrase"),
    [
        ("replicas:\n- http://a/v1\n- http://A:80", "3: replicas[1].url", "given by line 2"),
        ("replicas:\n- http://a\n- {url: 'http://b', name: a}", "3: replicas[1].name", "line 2"),
        (ONE + "lanes:\n- name: a\n- {name: a, max_input_tokens: 1}", "4: lanes[1].name", "line 3"),
        (ONE + "lanes:\n- name: a\n- name: b", "4: lanes[1].max_input_tokens", "only one lane"),
        (
            ONE + "lanes:\n- {name: a, max_input_tokens: 9}\n- {name: b, max_input_tokens: 9}",
            "4: lanes[1].max_input_tokens",
            "this size too",
        ),
        (POOLS + "lanes: [{name: a, pool: z}]", "2: lanes[0].pool", "one of: x, y"),
        (
            POOLS + "lanes:\n- {name: a, pool: x, max_input_tokens: 1}\n"
            "- {name: b, pool: y, max_input_tokens: 2}\n- {name: c}",
            "5: lanes[2]",
            "other lanes name every pool",
        ),
        (
            ONE + f"tenants:\n  a: {{keys: k}}\n  b: {{keys: 'SHA256:{DIGEST.upper()}'}}",
            "4: tenants.b.keys[0]",
            "tenant a (line 3)",
        ),
        (ONE + "tenants: {a: {keys: 'sha256:abc'}}", "2: tenants.a.keys[0]", "64 hex"),
        (ONE + "models: {a: {aliases: b}, b: }", "2: models.a.aliases[0]", "a model's name"),
        (ONE + "models: {a: {aliases: c}, b: {aliases: c}}", "2: models.b.aliases[0]", "of a"),
        (ONE + "models: {a: {fallback: {}}}", "2: models.a.fallback", "set model, message"),
        (ONE + "models: {a: {fallback: {model: a}}}", "2: models.a.fallback.model", "itself"),
        (
            ONE + "models: {a: {aliases: b, fallback: {model: b}}}",
            "2: models.a.fallback.model",
            "itself",
        ),
        (VERSIONS + "    - {name: 1.1, weight: 1}", "5: models.m.versions[0].name", "no replica"),
        (VERSIONS + "    - {name: 1.10, weight: 0}", "4: models.m.versions", "every weight is 0"),
        (VERSIONS + "    - {name: 1.10, weight: -1}", "5: models.m.versions[0].weight", "0"),
        (
            VERSIONS + "    - {name: 1.10, weight: 1}\n" * 2,
            "6: models.m.versions[1].name",
            "line 5",
        ),
        (PLACED + "location: {zone: y}", "2: location.zone", "no replica is in the zone y"),
        (PLACED + "location: {zone: z}", "2: location.zone", "several regions"),
        (PLACED + "location: {region: ap}", "2: location.region", "no replica"),
        (ONE + "models: {a: {tokenizer: ./gone}}", "2: models.a.tokenizer", "no folder"),
        (ONE + "limits:\n  body_memory: 1MB", "3: limits.body_memory", "below max_body_size"),
        (ONE + "limits:\n  max_body_size: 1GB", "3: limits.max_body_size", "below max_body_size"),
        (ONE + "listen: localhost:8081", "2: listen", "clash"),
        (ONE + "admin: {listen: '0.0.0.0:8080', token: t}", "2: admin.listen", "clash"),
        (ONE + "listen: 0.0.0.0:80", "2: listen", "allow_unauthenticated"),
        (ONE + "admin: {listen: '[::]:81'}", "2: admin.listen", "admin.token"),
        (ONE + "cors: {origins: ['https://a/']}", "2: cors.origins[0]", "trailing /"),
        (ONE + "cors: {origins: ['https://*.a']}", "2: cors.origins[0]", "not an origin"),
        ("replicas: [{url: 'https://a', tls: {key: k}}]", "1: replicas[0].tls.key", "set cert"),
        ("replicas: [{url: 'https://a', tls: {ca: c.yaml}}]", "1: replicas[0].tls.ca", "PEM"),
    ],
)
def test_settings_that_clash_are_refused_with_their_line(errors, text, start, phrase):
    (error,) = errors(text)
    assert error.startswith(f"c.yaml:{start}: ")
    assert phrase in error


@pytest.mark.parametrize(
    "text",
    [
        ONE + "models: {a: {fallback: {model: b}}, b: {fallback: {message: Sorry}}}",
        VERSIONS + "    - {name: gone, weight: 0}\n    - {name: 1.10, weight: 1}",
        PLACED + "location: {zone: y, region: eu}",
        ONE + "listen: 0\nadmin: {listen: 0}",
        ONE + "listen: 0.0.0.0:80\nallow_unauthenticated: true",
        ONE + "listen: 0.0.0.0:80\ntenants: {a: {keys: [k, k]}}",
        ONE + "admin: {listen: '0.0.0.0:81', allow_unauthenticated: true}",
        ONE + "lanes: [{name: a, max_input_tokens: 1}, {name: b, pool: default}]",
        POOLS + "lanes: [{name: a, max_input_tokens: 1}, {name: b, pool: y}]",
    ],
)
def test_their_near_misses_load(load, text):
    assert load(text).replicas[0].url == "http://a"


def test_a_broken_section_causes_no_false_clash(errors):
    (error,) = errors(ONE + "listen: 0.0.0.0:80\ntenants: {a: {keys: '${BACKSTAY_UNSET}'}}")
    assert "BACKSTAY_UNSET" in error


def test_origins_take_the_form_that_a_browser_sends(load):
    config = load(ONE + "cors: {origins: ['HTTPS://App.Example:443', 'http://[::1]:443', '*']}")
    assert config.cors.origins == ["https://app.example", "http://[::1]:443", "*"]


def test_tls_files_must_be_a_matching_unencrypted_pair(load, errors, tmp_path):
    authority = trustme.CA()
    pair = authority.issue_cert("localhost")
    pair.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    pair.private_key_pem.write_to_path(tmp_path / "key")
    authority.private_key_pem.write_to_path(tmp_path / "other")
    locked = serialization.load_pem_private_key(pair.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    (tmp_path / "locked").write_bytes(locked)

    text = ONE + "tls:\n  cert: {}\n  key: {}"
    assert load(text.format("cert", "key")).tls.key == tmp_path / "key"
    assert "3: tls.cert: the file is missing" in errors(text.format("gone", "key"))[0]
    assert "holds no certificate" in errors(text.format("key", "cert"))[0]
    assert "4: tls.key: the key is not the certificate's" in errors(text.format("cert", "other"))[0]
    assert "unencrypted" in errors(text.format("cert", "locked"))[0]
