import io
import random
import re
import sys
from pathlib import Path

import pytest

from backstay.config.load import load_config
from backstay.config.schema import Config
from backstay.records.problem import Problem

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE = "replicas: [http://127.0.0.1:8001]\n"
SECRET = "sk-Zq81xVu4hT0pLm27"


def test_the_isolation_example_loads_with_no_environment():
    config = load_config(EXAMPLES / "isolation.yaml")
    assert [replica.label for replica in config.replicas] == ["127.0.0.1:8001", "127.0.0.1:8002"]
    assert config.limits.model_dump(exclude_defaults=True) == {
        "max_input_tokens": 8192,
        "max_output_tokens": 1024,
        "max_batch_tokens": 16384,
        "request_timeout": 30,
        "global_concurrency": 32,
        "per_user_concurrency": 4,
        "per_session_turns": 50,
    }
    lanes = [(x.name, x.max_input_tokens, x.concurrency, x.timeout, x.pool) for x in config.lanes]
    assert lanes == [("short", 2048, 16, 8, None), ("long", 8192, 4, 30, "default")]


def test_a_config_survives_the_trip_to_a_child_process(load):
    config = load(
        "listen: '[::1]:9'\nadmin: {listen: 0, token: abc}\npoll_interval: 0.01ms\n"
        "replicas: [{url: 'https://h/x/v1/', api_key: 007, version: 1.10}]\n"
        "tenants: {1: {keys: k, rate: {per_second: 0.5}, observe: yes}}\n"
        "limits: {observe: request_timeout, max_body_size: 1.5MB}\nmodels: {m: }\n"
    )
    assert Config.model_validate_json(config.model_dump_json()) == config
    assert config.tenants["1"].observe is True
    assert config.limits.observe == ["request_timeout"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_neither_values_nor_lines(load, errors, encoding, newline):
    text = "replicas:\n- url: http://h\n  name: 北京\n".replace("\n", newline)
    assert load(text.encode(encoding)).replicas[0].name == "北京"
    assert errors((text + "oops: 1").encode(encoding))[0].startswith("c.yaml:4: oops: ")


@pytest.mark.parametrize("text", ["2026-12-01", "1.10", "007", "0x1F", "1e3", "no", "12:30", "="])
def test_unquoted_text_stays_as_it_was_written(load, text):
    config = load(
        f"replicas:\n- url: http://h\n  version: {text}\ntenants:\n  {text}:\n    keys: {text}"
    )
    assert config.replicas[0].version == text
    assert config.tenants[text].keys == [text]


def test_short_forms_and_empty_sections_mean_what_they_seem_to(load):
    short = load("replicas: http://h/v1\nlimits:\nlanes:\ntls:\ntenants:\ncors:\n  origins:\n")
    assert short == load("replicas:\n  - url:\thttp://h\t# a tab\n    name: null\n")


def test_a_choice_may_be_in_any_letter_case(load):
    assert load("replicas: [{url: 'http://h', engine: vLLM}]").replicas[0].engine == "vllm"


def test_anchors_and_merge_keys_share_settings(load):
    config = load(
        "replicas:\n- &a {url: 'http://a', zone: z, node: n1}\n- &b {url: 'http://b', zone: y}\n"
        "- {url: 'http://c', <<: [*b, *a]}\n"
    )
    last = config.replicas[2]
    assert (last.url, last.zone, last.node) == ("http://c", "y", "n1")


def test_the_environment_fills_values_and_cannot_inject_yaml(load, monkeypatch):
    monkeypatch.setenv("PORT", "8123")
    monkeypatch.setenv("NODE", "x, pool: ${PORT}} # y\n")
    config = load(
        "replicas: [{url: 'http://h:${PORT}', node: '${NODE}', zone: '$${PORT} $5'}]\n"
        "limits:\n  max_input_tokens: ${PORT}\n"
    )
    replica = config.replicas[0]
    assert (replica.url, replica.pool) == ("http://h:8123", "default")
    assert (replica.node, replica.zone) == ("x, pool: ${PORT}} # y", "${PORT} $5")
    assert config.limits.max_input_tokens == 8123


@pytest.mark.parametrize(
    ("text", "start", "phrase"),
    [
        ("limits:\n  max_imput_tokens: 1", "3: limits.max_imput_tokens", "mean max_input_tokens?"),
        ("limits:\n  maxInputTokens: 1", "3: limits.maxInputTokens", "mean max_input_tokens?"),
        ("limits:\nrequest_timeout: 1", "3: request_timeout", "belongs under limits"),
        ("limits:\n  lanes: []", "3: limits.lanes", "belongs at the top level"),
        ("limits:\n  timeout: 1", "3: limits.timeout", "nearest key here is"),
        ("lanes: [{nmae: a}]", "2: lanes[0].nmae", "did you mean name?"),
        ("retry: {zzz: 1}", "2: retry.zzz", "the keys here are attempts, budget"),
        ("listen: 1\nlisten: 2", "3: listen", "also on line 2"),
        ("limits:\n\tmax_input_tokens: 1", "3", "a tab"),
        ("limits:\n\xa0\xa0max_input_tokens: 1", "3", "U+00A0"),
        ("state: “x”", "2: state", "curly quotes"),
        ("tenants: {a: {keys: [“${K}”]}}", "2", "curly quotes"),
        ("tenants: {a: {keys: [${K}]}}", "2", "needs quotes"),
        ("state: ${BACKSTAY_UNSET}", "2: state", "has no BACKSTAY_UNSET"),
        ("state: ${BACKSTAY_EMPTY}", "2: state", "BACKSTAY_EMPTY is empty"),
        ("state: ${A:-b}", "2: state", "$${"),
        ("state: 'x\nlisten: 1\n", "2", "never closed"),
        ('state: "a\\0"', "2: state", "control character"),
        ('state: "\\ud800"', "2: state", "control character"),
        ('state: "\\UFFFFFFFF"', "1", "escape"),
        ("state: \x1b[0m", "2", "control character"),
        ("```", "2", "code fence"),
        ("state: [a]", "2: state", "one value"),
        ("---\nlisten: 1", "2", "second YAML document"),
        ("limits: 5", "2: limits", "keys are wanted"),
        ("lanes: {name: a}", "2: lanes", "a list is wanted"),
        ("lanes: [{queue: 1}]", "2: lanes[0].name", "required"),
        ("limits: {max_input_tokens: 8k}", "2: limits.max_input_tokens", "whole number"),
        ("limits: {max_input_tokens: true}", "2: limits.max_input_tokens", "whole number"),
        ("limits: {max_input_tokens: 0}", "2: limits.max_input_tokens", "more than 0"),
        ("limits: {request_timeout: soon}", "2: limits.request_timeout", "250ms"),
        ("limits: {observe: [rate]}", "2: limits.observe[0]", "'per_user_rate'"),
        ("tenants: {a: {keys: k, models: }}", "2: tenants.a.models[0]", "no value"),
        ("tenants: {a: {keys: []}}", "2: tenants.a.keys", "empty"),
        ("limits: &x {<<: *x}", "2: limits", "loop"),
        ("state: !!python/object/apply:os.getcwd []", "2: state", "one value"),
        pytest.param("state: " + "[" * 100_000, "2", "more than 32 deep", id="deep"),
    ],
)
def test_an_error_gives_its_line_key_cause_and_mend(errors, monkeypatch, text, start, phrase):
    monkeypatch.setenv("BACKSTAY_EMPTY", "")
    (error,) = errors(ONE + text)
    assert error.startswith(f"c.yaml:{start}: ")
    assert phrase in error
    assert "; " in error


@pytest.mark.parametrize(
    "text",
    [
        "admin:\n  token: *{0}",
        "admin:\n  token: &{0}",
        "admin:\n  token: !{0}",
        "admin:\n  token: !{0}!x y",
        "admin:\n  token: #{0}",
        "admin:\n  token: {0} x",
        "admin:\n  token: '{0}",
        "admin:\n  token: @{0}",
        "admin:\n  token:{0}",
        "admin: {{token:{0}}}",
        "admin: {{token: a, {0}}}",
        "admin: {{{0}, {0}}}",
        "admin: {{token: [{0}]}}",
        "admin: {{token: '${{{0}}}'}}",
        "tenants: {{{0}: acme}}",
        "tenants: {{acme: {0}}}",
        "tenants: {{acme: {{{0}: x}}}}",
        "tenants: {{a: {{keys: {0}}}, b: {{keys: {0}}}}}",
        "tenants: {{a: {{keys: 'sha256:{0}'}}}}",
        "tls: {{cert: {0}, key: {0}}}",
    ],
)
def test_an_error_never_shows_a_key(errors, text):
    assert SECRET not in "".join(errors(ONE + text.format(SECRET)))


def test_all_errors_come_at_once_in_the_order_of_the_file(errors):
    found = errors(
        "replicas: [http://a, http://a]\nlimits: {max_input_tokens: x, oops: 1}\n"
        "cors: {origins: app}\nstate: ${BACKSTAY_UNSET}\n"
    )
    assert [error.split(":")[1] for error in found] == ["1", "2", "2", "3", "4"]


def test_a_flood_of_errors_is_cut_short(errors):
    found = errors(ONE + "".join(f"key{i}: 1\n" for i in range(500)))
    assert len(found) == 21
    assert found[-1].startswith("and 480 more")


def test_alias_bombs_are_refused(errors):
    lists = "".join(f", &a{i + 1} [*a{i}, *a{i}]" for i in range(60))
    assert "one value is wanted" in errors(f"{ONE}allowed_hosts: [&a0 x{lists}]")[0]
    merges = "".join(f"  m{i + 1}: &m{i + 1} {{<<: [*m{i}, *m{i}, *m{i}]}}\n" for i in range(30))
    assert "use fewer aliases" in errors(ONE + "models:\n  m0: &m0 {}\n" + merges)[0]
    wide = f"allowed_hosts: [&a {'x' * 100_000}{', *a' * 1000}]"
    assert "use fewer aliases" in errors(ONE + wide)[0]


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "c.yaml:1: the file is empty"),
        (b"# nothing\n", "c.yaml:1: the file is empty"),
        (b"listen: 1\nreplicas:\n", "no replicas"),
        (b"- a\n- b\n", "c.yaml:1: this is a list"),
        (b"a: 1\nb: caf\xe9\n", "c.yaml:2: this is not UTF-8"),
        pytest.param(b"#" * (2**20 + 1), "at most 1 MB", id="huge"),
    ],
)
def test_a_file_that_is_no_config_is_refused(errors, content, phrase):
    (error,) = errors(content)
    assert phrase in error


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(Problem, match=r"gone\.yaml: No such file"):
        load_config(tmp_path / "gone.yaml")
    with pytest.raises(Problem, match="is a folder"):
        load_config(tmp_path)


def test_a_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{ONE}listen: x".encode())))
    with pytest.raises(Problem, match=r"^<stdin>:2: listen: "):
        load_config(Path("-"))


def test_paths_in_the_file_start_at_the_file_and_others_at_the_working_folder(
    tmp_path, monkeypatch
):
    (tmp_path / "etc/tok").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    path = Path("etc/c.yaml")
    path.write_text(ONE + "models: {a: {tokenizer: tok}, b: {tokenizer: org/name}}\n")
    config = load_config(path)
    assert config.state == tmp_path / "backstay-state"
    assert [m.tokenizer for m in config.models.values()] == [f"{tmp_path}/etc/tok", "org/name"]
    path.write_text(ONE + "state: ./s")
    assert load_config(path).state == tmp_path / "etc/s"
    assert load_config(path, state=Path("t")).state == tmp_path / "t"


def test_flags_add_replicas_and_override_the_rest(load):
    text = ONE + "listen: ${BACKSTAY_UNSET}\nadmin: {listen: 2, token: t}"
    config = load(text, replicas=["http://b/"], listen="3", admin="localhost:4")
    assert [replica.url for replica in config.replicas] == ["http://127.0.0.1:8001", "http://b"]
    assert (config.listen.port, config.admin.listen.port, config.admin.token) == (3, 4, "t")
    assert load("", replicas=["http://b"]) == load_config(None, replicas=["http://b"])


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ({"listen": "x"}, "--listen: "),
        ({"listen": "0.0.0.0:80"}, "--listen: anyone"),
        ({"listen": "8081"}, "--listen: the gateway"),
        ({"admin": "0.0.0.0:81"}, "--admin: anyone"),
        ({"state": Path("c.yaml")}, "--state: "),
        ({"replicas": ["127.0.0.1:8001"]}, "--replica: "),
        ({"replicas": ["http://b", f"http://me:{SECRET}@c"]}, "--replica number 2: "),
        ({"replicas": ["http://127.0.0.1:8001/v1"]}, "--replica: this URL is also given by line 1"),
    ],
)
def test_an_error_in_a_flag_names_the_flag(errors, flags, start):
    (error,) = errors(ONE, **flags)
    assert error.startswith(start)
    assert SECRET not in error


def test_no_file_and_no_replica_says_how_to_give_one():
    with pytest.raises(Problem, match=r"^there are no replicas; pass --replica"):
        load_config(None)


def test_a_mangled_file_loads_or_names_a_line(load):
    rng = random.Random(1)
    source = re.sub(r"#.*", "", (EXAMPLES / "isolation.yaml").read_text())
    source += "tenants:\n  a: &a {keys: [k], observe: [rate]}\nmodels: {m: {aliases: [n]}}\n"
    pieces = [*":-[]{},'\"&*!|>%?#\n \t\\", "<<: ", "*a", "null", "${", "? ", "!!set ", ""]
    refused = 0
    for _ in range(300):
        text = source
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 1, 8]) :]
        try:
            load(text)
        except Problem as problem:
            refused += 1
            assert re.match(r"c\.yaml:\d+: .*; ", str(problem)), text
    assert 0 < refused < 300
