import random
from decimal import Decimal
from itertools import combinations_with_replacement

import pytest

from backstay.drills.domains import losable
from backstay.planning.cautions import cautions
from backstay.planning.layout import layout_of
from backstay.records.problem import Problem
from tests.planning.samples import config_of, plan, random_replicas, replica

TWO_ZONES = "eu/a/1", "eu/a/2", "eu/b/3", "eu/b/4"


@pytest.mark.parametrize(
    ("load", "tier"), [(200, "zone"), (201, "node"), (300, "node"), (301, "none")]
)
def test_a_loss_is_survived_if_what_is_left_is_at_least_the_load(load, tier):
    assert plan(config_of(*TWO_ZONES), load).tier == tier


def test_rounding_fails_no_layout_that_just_carries_its_load():
    config = config_of(replica("e/a/1", 0.1), replica("e/a/2", 0.7), replica("u/b/3", 0.8))
    assert plan(config, 0.8).tier == "region"


def test_a_shortfall_has_its_domain_the_replicas_to_add_and_their_cost():
    config = config_of(
        *(replica(p, gpus=2) for p in (*TWO_ZONES, "eu/b/5")), costs={"gpu_hour": 2.5}
    )
    found = plan(config, 250)
    zone, region = (found.models[0].losses[kind] for kind in ("zone", "region"))
    assert (zone.weakest, zone.shortfall_tokens_per_second) == ("eu/b", 50)
    assert (zone.add.where, zone.add.cost_per_hour) == ({"eu/a": 1}, Decimal(5))
    assert region.add.where == {"a new region": 3}
    assert "not zone eu/b, which leaves it 50 tokens a second short" in found.summary


@pytest.mark.parametrize("kind", ["node", "zone", "region"])
def test_the_replicas_to_add_are_enough_and_no_fewer_are(kind):
    draw, mended = random.Random(1), 0
    for _ in range(60):
        replicas, load = random_replicas(draw, 6, (100, 100, 250)), draw.randrange(50, 700)
        if not (add := plan(config_of(*replicas), load).models[0].losses[kind].add):
            continue
        rate = replicas[int(add.like[1:])]["tokens_per_second"]

        def survives(places, replicas=replicas, rate=rate, load=load):
            paths = [f"{p}/new/new".split("/")[:2] for p in places]
            added = [replica(f"{r}/{z}/n{i}", rate) for i, (r, z) in enumerate(paths)]
            return plan(config_of(*replicas, *added), load).survives[kind]

        where = [p for p, count in add.where.items() for _ in range(count)] or ["e"] * add.replicas
        assert len(where) == add.replicas
        assert survives(where)
        places = {r["region"] + f"/{r['zone']}" * (kind == "zone") for r in replicas} | {*where}
        fewer = combinations_with_replacement(sorted(places), add.replicas - 1)
        assert not any(map(survives, fewer))
        mended += 1
    assert mended > 15


def test_zones_of_one_name_in_two_regions_are_two_zones():
    assert plan(config_of("eu/a/1", "us/a/1"), 100).tier == "region"


def test_an_unlabelled_replica_is_lost_with_whatever_may_hold_it():
    assert plan(config_of("eu/a/1", "eu//2"), 100).tier == "node"
    assert plan(config_of("/a/1", "/b/2"), 100).tier == "zone"
    assert plan(config_of("//", "//"), 100).tier == "none"
    assert plan(config_of("//", replica("//", url="http://127.0.0.2")), 100).tier == "node"


def test_a_node_is_not_two_because_one_of_its_replicas_lacks_a_zone():
    config = config_of("eu/a/1", "eu//1", "us/b/2")
    assert plan(config, 200).survives["node"] is False
    assert ["r0", "r1"] in losable({r.label: r for r in config.replicas}, "node").values()


def test_unknown_capacity_gives_a_verdict_only_where_it_could_not_matter():
    found = plan(config_of("eu/a/1", "eu/b/2", replica("eu/b/3", None)), 100)
    assert found.survives == {"node": True, "zone": True, "region": False}
    found = plan(config_of("eu/a/1", "eu/b/2", replica("eu/b/3", None)), 150)
    assert found.survives == {"node": None, "zone": False, "region": False}
    assert (found.tier, "unknown" in found.summary) == (None, True)


def test_each_model_has_its_own_replicas_load_and_objective():
    replicas = [replica(p, models=["a"]) for p in TWO_ZONES]
    replicas += [replica(p, models=["b"]) for p in TWO_ZONES[:2]]
    slos = [{"name": "a", "target": 0.999, "model": "a"}, {"name": "all", "target": 0.99}]
    found = plan(config_of(*replicas, slos=slos), "b=100 200")
    assert [(m.tier, m.needs) for m in found.models] == [("zone", "zone"), ("node", "node")]
    assert (found.tier, found.supported) == ("node", True)
    assert plan(config_of(*replicas, slos=slos), 200).supported is False


@pytest.mark.parametrize("load", ["0", "-1", "nan", "inf", "many", "other=5"])
def test_a_load_that_cannot_be_used_is_refused(load):
    with pytest.raises(Problem, match="--load"):
        plan(config_of(*TWO_ZONES), load)


def test_a_cold_standby_counts_for_nothing():
    config = config_of("eu/a/1", replica("us/b/2", cold_standby=True))
    assert plan(config, 100).tier == "none"


@pytest.mark.parametrize(
    ("extra", "planning", "drilled_s", "words"),
    [
        ([replica("eu/b/5", cold_standby=True)], {}, 0, "cold standbys"),
        (["eu//5"], {}, 0, "r4; set their zone"),
        ([replica("eu/b/5", None)], {}, 0, "capacity is unknown"),
        ([], {"gateways": 1}, 0, "lone gateway"),
        ([], {}, None, "no failover drill"),
        ([], {"drill_within": "1d"}, 0, "2.0 days ago"),
    ],
)
def test_each_weakness_is_one_warning(extra, planning, drilled_s, words):
    config = config_of(*TWO_ZONES, *extra, planning={"gateways": 2} | planning)
    (warning,) = cautions(config, layout_of(config), drilled_s, 2 * 86400)
    assert words in warning
