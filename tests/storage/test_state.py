import errno
import os

import pytest

from backstay.records.problem import Problem
from backstay.storage.state import Running, StateFolder


@pytest.fixture
def state(tmp_path):
    return StateFolder(tmp_path / "deep" / "state")


def test_secrets_are_made_once_and_for_the_owner_only(state):
    with state.claim():
        first = state.secret(), state.admin_token()
    with state.claim():
        assert (state.secret(), state.admin_token()) == first
    assert len(first[0]) == 32
    for name in ("secret", "admin-token"):
        assert (state.path / name).stat().st_mode & 0o777 == 0o600


def test_a_second_claim_is_refused_and_leaves_the_first_alone(state):
    running = Running(4321, "127.0.0.1:1", "127.0.0.1:2")
    with state.claim():
        state.announce(running)
        with pytest.raises(Problem, match=r"pid 4321.*--state"), StateFolder(state.path).claim():
            pass
        assert state.find_running() == running
    assert state.find_running() is None


def test_a_newer_folder_is_refused_untouched(state):
    with state.claim():
        assert (state.path / "version").read_text() == "1\n"
    (state.path / "version").write_text("2\n")
    with pytest.raises(Problem, match=r"format 2.*upgrade"), state.claim():
        pass
    assert (state.path / "version").read_text() == "2\n"


@pytest.mark.parametrize("name", ["version", "secret", "admin-token"])
def test_an_emptied_file_is_named_and_never_used(state, name):
    state.path.mkdir(parents=True)
    (state.path / name).touch()
    with pytest.raises(Problem, match=f"{name} is damaged"), state.claim():
        state.secret()
        state.admin_token()


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Problem, match="not a folder"), StateFolder(tmp_path / "file").claim():
        pass


def test_a_used_folder_is_claimed_on_a_read_only_disk(state, monkeypatch):
    def read_only(path, flags, *mode, real=os.open):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *mode)

    with state.claim():
        secret = state.secret()
    monkeypatch.setattr(os, "open", read_only)
    with state.claim():
        assert state.secret() == secret
        with pytest.raises(Problem, match="another"), StateFolder(state.path).claim():
            pass
