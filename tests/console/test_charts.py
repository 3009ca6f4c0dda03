import math
import random

import msgspec
import pytest

from backstay.config.schema import Config
from backstay.console.chart_history import MOST_MODELS, SPANS_S, History
from backstay.console.chart_steps import of_batches
from backstay.console.charts import LAG_S, ChartsFeature
from backstay.console.control import Control
from backstay.records.engine import Load
from backstay.records.problem import Problem
from backstay.records.request import Batch
from backstay.records.status import LaneStatus, ModelDemand
from backstay.storage import segments
from backstay.storage.journal_writer import SegmentFiles
from backstay.storage.state import StateFolder
from tests.console.samples import gateway_status, replica_status
from tests.support.ledger import ended

START_S = 1_800_000_000  # on a border of every step


class World:
    def __init__(self, folder):
        self.now, self.gateway, self.state = START_S, None, StateFolder(folder)
        config = Config(replicas=[{"url": "http://127.0.0.1:1"}], limits={"max_input_tokens": 500})
        self.feature = ChartsFeature(Control(config, self.state, b"", self.ask), lambda: self.now)

    async def ask(self):
        return self.gateway

    async def serve(self, from_s, until_s, records=()):
        batch = Batch("r", 0, 0, START_S + from_s, START_S + until_s, list(records))
        files = SegmentFiles(self.state.journal)
        files.write(segments.frame(msgspec.msgpack.encode(batch)))
        files.close()
        self.now = batch.until_s
        await self.feature.read_journal()

    async def sample(self, at_s, **status):
        self.now, self.gateway = START_S + at_s, gateway_status(**status)
        await self.feature.sample()

    def charts(self, last_s, window="5m", model=""):
        self.now = START_S + last_s + LAG_S + 0.01
        return self.feature.charts(window, model)


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def test_with_nothing_known_every_value_is_null(world):
    for window, step_s, count in (("5m", 3, 100), ("1h", 30, 120), ("24h", 300, 288)):
        charts = world.charts(0, window)
        assert (charts.step_s, len(charts.time_s), charts.time_s[-1]) == (step_s, count, START_S)
        assert msgspec.structs.astuple(charts.series) == ([None] * count,) * 11
        assert (charts.prompt_sizes, charts.refusals) == ([], {})


async def test_an_idle_gateway_has_a_rate_of_0_and_one_that_is_down_has_none(world):
    bad = ended(START_S + 1, outcome="bad", model="n")
    await world.serve(0, 6, [ended(START_S + 1), ended(START_S + 2), bad])
    await world.serve(10, 12, [ended(START_S + 11)])
    series = world.charts(9).series
    assert series.requests_per_s[-5:] == [None, 1, 0, None, 0.5]
    assert series.output_tokens_per_s[-4:] == [20, 0, None, 10]
    assert series.first_token_p50_s[-3:-1] == [None, None]
    assert world.charts(9, model="m").series.bad_per_s[-4] == 0
    assert world.charts(9, model="n").series.bad_per_s[-4:] == [0.3333, 0, None, 0]
    assert world.charts(9, "24h").series.requests_per_s[-1] == 4 / 8


async def test_percentiles_are_within_5_percent_of_the_exact_ones(world):
    draw = random.Random(1)
    records = [
        ended(START_S + n / 100, first_token_s=draw.lognormvariate(-2, 1), duration_s=30 + n % 70)
        for n in range(2000)
    ]
    await world.serve(0, 30, records)
    series = world.charts(27, "1h").series
    for measure in ("first_token", "token_gap"):
        exact = sorted(getattr(record, f"{measure}_s") for record in records)
        for percent in (50, 99):
            shown = getattr(series, f"{measure}_p{percent}_s")[-1]
            assert shown == pytest.approx(exact[math.ceil(20 * percent) - 1], rel=0.05)


async def test_prompts_are_set_against_the_limits_and_refusals_counted_by_reason(world):
    refused = {"attempts": [], "status": 413, "outcome": "malformed", "reason": "input_too_long"}
    records = [ended(START_S, input_tokens=tokens) for tokens in (16, 17, 32)]
    await world.serve(0, 3, [*records, ended(START_S, input_tokens=600, **refused)])
    await world.sample(3)
    charts = world.charts(0)
    sizes = {size.at_most_tokens: size.requests for size in charts.prompt_sizes if size.requests}
    assert (sizes, charts.refusals) == ({16: 1, 32: 2, 1024: 1}, {"input_too_long": 1})
    limits = [(limit.name, limit.tokens) for limit in charts.limits]
    assert limits == [("max_input_tokens", 500), ("context of m", 8192)]
    assert world.charts(400).refusals == {}


async def test_load_is_that_of_the_replicas_which_say(world):
    replicas = [
        replica_status("a", load=Load(running=2, waiting=1, kv_use=0.5)),
        replica_status("b", load=Load(running=6)),
        replica_status("c", load=Load()),
    ]
    models = [ModelDemand("m", None, 2, ["a", "b"], queued=3), ModelDemand("n", None, 1, ["c"])]
    lanes = [LaneStatus("short", None, 8, None, 3, 256)]
    await world.sample(0, replicas=replicas, models=models, lanes=lanes)
    for model, load in {"": (4, 4, 0.5), "m": (4, 4, 0.5), "n": (0, None, None)}.items():
        series = world.charts(0, model=model).series
        assert (series.queued[-1], series.batch_size[-1], series.kv_use[-1]) == load


async def test_prefix_hits_are_as_answers_say_or_else_by_counters_that_may_start_again(world):
    for step, (hits, queries) in enumerate([(50, 100), (75, 200), (1, 2), (2, 4)]):
        load = Load(prefix_hit_tokens=hits, prefix_query_tokens=queries)
        await world.sample(3 * step, replicas=[replica_status(load=load)])
    await world.serve(9, 12, [ended(START_S + 10, cached_tokens=90)])
    assert world.charts(9).series.prefix_hit_rate[-4:] == [None, 0.25, None, 0.9]


async def test_a_bad_window_or_an_unknown_model_is_refused(world):
    await world.sample(0)
    for window, model in (("soon", ""), ("1s", ""), ("2d", ""), ("5m", "misspelt")):
        with pytest.raises(Problem, match=r"^(window|model): "):
            world.charts(0, window, model)


def test_memory_is_bounded_in_models_and_in_time():
    history = History()
    records = [ended(START_S, model=f"m{n}") for n in range(100)]
    history.add(of_batches([Batch("r", 0, 0, START_S, START_S + 3, records)]), START_S)
    assert len(history.steps) == 1 + MOST_MODELS
    assert history.charts("", 60, START_S, []).series.requests_per_s[-1] == 33.3333
    assert history.charts("m99", 60, START_S, []).series.requests_per_s[-1] is None
    for now in range(START_S + 300, START_S + 2 * 86400, 300):
        history.add(of_batches([Batch("r", 0, 0, now - 3, now, [])]), now)
    history.prune(now)
    assert list(history.steps) == [""]
    for step_s, kept in history.steps[""].items():
        assert now - min(kept) < 1.1 * SPANS_S[step_s]
