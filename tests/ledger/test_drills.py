import contextlib

from backstay.ledger import drills
from backstay.records.drill import DrillResult
from tests.support.ledger import filled


def test_a_frequent_drill_pushes_out_only_its_own_oldest_results(tmp_path):
    rare = DrillResult(1, "zone-loss", "simulated", False, failures=["answers were lost"])
    with contextlib.closing(filled(tmp_path)) as ledger, ledger.writing() as connection:
        drills.store(connection, rare)
        for time_s in range(2, 112):
            drills.store(connection, DrillResult(time_s, "replica-kill", "simulated", True))
        drills.store(connection, DrillResult(200, "region-loss", "simulated", None))
        found = drills.recent(connection, 1000)
        assert [result.time_s for result in found] == [*range(111, 11, -1), 1]
        assert found[-1] == rare
        assert drills.recent(connection, 2) == found[:2]
