import pytest

from tests.support.ledger import filled


@pytest.fixture
def ledger(tmp_path):
    database = filled(tmp_path)
    yield database
    database.close()
