import pytest

from backstay.config.load import load_config
from backstay.records.problem import Problem


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads text or bytes as `c.yaml`, in a working folder of its own."""
    monkeypatch.chdir(tmp_path)

    def load(content, **flags):
        path = tmp_path / "c.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path.relative_to(tmp_path), **flags)

    return load


@pytest.fixture
def errors(load):
    """The lines of the Problem that loading raises."""

    def errors(content, **flags):
        with pytest.raises(Problem) as caught:
            load(content, **flags)
        return str(caught.value).split("\n")

    return errors
