from backstay.ledger import drills
from backstay.planning.cautions import last_failover_drill_s
from backstay.records.drill import DrillResult
from tests.support.ledger import filled


def test_an_old_pass_does_not_hide_a_later_failure(tmp_path):
    runs = [("simulated", True), ("staging", False), ("simulated", True), ("staging", True)]
    seen = []
    with filled(tmp_path).writing() as connection:
        for time_s, (target, passed) in enumerate(runs):
            drills.store(connection, DrillResult(time_s, "zone-loss", target, passed))
            seen.append(last_failover_drill_s(connection))
    assert seen == [0, None, None, 3]
