import socket
import subprocess

import pytest

from backstay.storage import segments
from tests.support.serve import BACKSTAY


def refusal(tmp_path, *flags):
    usual = ["--replica", "http://127.0.0.1:1", "--listen", "0", "--admin", "0"]
    command = [*BACKSTAY, "serve", *usual, "--state", tmp_path / "state", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize("flag", ["--listen", "--admin"])
def test_a_port_in_use_is_one_line_that_names_its_flag(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        line = refusal(tmp_path, flag, address)
    assert f"{address}: the port is in use" in line
    assert flag in line
    assert not (tmp_path / "state").exists()


def test_a_journal_from_a_newer_backstay_is_one_line(tmp_path):
    journal = tmp_path / "state" / "journal"
    journal.mkdir(parents=True)
    segments.path_of(journal, 1).write_bytes(segments.HEADER.pack(segments.MAGIC, 99))
    assert "journal format 99" in refusal(tmp_path)
