import contextlib
import json
import re
from pathlib import Path

import pytest

from backstay.ledger import case_format, cases
from backstay.ledger.case_format import Draft, Message, faults_in
from backstay.records.problem import Problem
from tests.support.feedback import case, report
from tests.support.ledger import ended, filled

NOW = 1_800_000_000.0
USER = "0123456789abcdef"


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(filled(tmp_path)) as database:
        yield database


def write(database, **changes):
    report(database, request := ended(NOW, user=USER), now=NOW)
    fields = {"reason": "Gave another city", "messages": [Message("user", "Hi")]}
    draft = Draft(**fields | {"must_hold": ["Paris"]} | changes)
    with database.writing() as connection:
        return cases.write_from(connection, request.id, draft, NOW)


def stored(database):
    with database.reading() as connection:
        return cases.read(connection)


def test_a_case_owes_nothing_to_its_report_but_the_model_and_category(database):
    first, second = write(database), write(database)
    assert stored(database) == [first] == [second]
    assert (first.model, first.category) == ("m", "wrong_source")
    assert not re.search(f"req_|acme|{USER}|18000".encode(), case_format.dumps([first]))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"reason": " "}, "no reason"),
        ({"reason": "ACME complained"}, "names the tenant"),
        ({"name": "acme_1"}, "names the tenant"),
        ({"reason": f"see req_{'0' * 24}"}, "request id"),
        ({"must_hold": [USER]}, "pseudonym"),
        ({"must_hold": []}, "checks nothing"),
        ({"must_hold": [" "]}, "phrase is empty"),
        ({"must_not_hold": ["paris"]}, "must not"),
        ({"messages": [Message("system", "Hi")]}, "asks nothing"),
        ({"messages": [Message("user", "x" * 2**18)]}, "over 256 KB"),
        ({"name": "a b"}, "name is not usable"),
    ],
)
def test_a_case_that_is_useless_or_names_somebody_is_refused(database, changes, said):
    with pytest.raises(Problem, match=said):
        write(database, **changes)
    assert stored(database) == []


def test_an_import_is_all_or_none_and_replaces_only_when_told(database, monkeypatch):
    def add(*new, **options):
        with database.writing() as connection:
            return cases.add(connection, new, **options)

    assert (add(case("a")), add(case("a"))) == (1, 0)
    with pytest.raises(Problem, match="different case is named a"):
        add(case("b"), case("a", reason="Another"))
    monkeypatch.setattr(cases, "MAX_CASES", 2)
    with pytest.raises(Problem, match="up to 2 cases"):
        add(case("b"), case("c"))
    assert stored(database) == [case("a")]
    assert add(case("b"), case("a", reason="Another"), replace=True) == 2
    assert stored(database) == [case("a", reason="Another"), case("b")]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "truncated"),
        ("[]", "Expected `object`"),
        ('{"format": 2, "new": 1}', "upgrade Backstay"),
        ('{"format": 1, "cases": [{"tenant": "acme"}]}', "unknown field `tenant`"),
        ('{"x": ' + "[" * 100_000, "gives the format"),
        (case_format.dumps([case(), case()]), "2 cases are named capital"),
        (case_format.dumps([case(max_tokens=2**62)]), "max_tokens"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause(text, said):
    with pytest.raises(Problem, match=said):
        case_format.loads(text, "cases.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manuals_file_is_read_as_windows_saves_it(tmp_path, encoding):
    manual = (Path(__file__).parents[2] / "docs/feedback.md").read_text()
    text = re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1]
    (path := tmp_path / "cases.json").write_text(text, encoding, newline="\r\n")
    found = case_format.loads(case_format.read_text(path, "it"), "it")
    assert json.loads(case_format.dumps(found)) == json.loads(text)


@pytest.mark.parametrize(
    ("held", "barred", "answer", "is_cut", "passes"),
    [
        (["is paris"], ["Lyon"], "It IS\n Paris.", False, True),
        (["Paris", "Seine"], [], "Paris", False, False),
        (["Paris"], ["Lyon"], "Paris or lyon", False, False),
        (["Paris"], [], "Paris, which", True, True),
        ([], ["Lyon"], "Let me think", True, False),
        ([], ["Lyon"], " ", False, False),
    ],
)
def test_an_answer_passes_only_what_it_shows(held, barred, answer, is_cut, passes):
    faults = faults_in(case(must_hold=held, must_not_hold=barred), answer, is_cut=is_cut)
    assert (faults == []) == passes
