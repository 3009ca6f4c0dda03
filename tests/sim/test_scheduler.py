import random

import pytest

from backstay.sim.kv import BLOCK_TOKENS
from backstay.sim.scheduler import Scheduler, Sequence
from backstay.sim.settings import SimSettings


def scheduler_with(*sequences, **settings):
    scheduler = Scheduler(SimSettings(**settings))
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler


def prompt(word, tokens, **fields):
    return Sequence([word] * tokens, **fields)


def step(scheduler):
    planned = scheduler.plan()
    ready = scheduler.finish(planned)
    for sequence in ready:
        sequence.tokens.append("out")
    return planned.duration_s, ready


def serve(scheduler, sequence):
    scheduler.add(sequence)
    while not step(scheduler)[1]:
        pass
    scheduler.remove(sequence)
    return sequence.cached_tokens


def test_an_idle_engine_has_no_step():
    assert scheduler_with().plan() is None


def test_sequences_past_the_slots_wait_and_start_in_order():
    a, b, c, d = (prompt(word, 4) for word in "abcd")
    scheduler = scheduler_with(a, b, c, d, slots=2)
    assert step(scheduler)[1] == [a, b]
    scheduler.remove(a)
    assert (list(scheduler.running), list(scheduler.waiting)) == ([b, c], [d])


def test_a_queue_of_zero_still_fills_the_slots():
    scheduler = scheduler_with(prompt("a", 4), slots=2, max_waiting=0)
    assert scheduler.has_room(1)
    assert not scheduler.has_room(2)


def test_a_long_prefill_comes_in_chunks_and_slows_its_neighbour():
    short, long = prompt("a", 4), prompt("b", 5000)
    scheduler = scheduler_with(short, prefill_chunk_tokens=2000)
    step(scheduler)
    assert step(scheduler) == (pytest.approx(0.02), [short])
    scheduler.add(long)
    assert [step(scheduler) for _ in range(3)] == [
        (pytest.approx(0.12), [short]),
        (pytest.approx(0.12), [short]),
        (pytest.approx(0.07), [short, long]),
    ]


def test_sixteen_decodes_take_a_fifth_longer_than_one():
    scheduler = scheduler_with(*(prompt(str(n), 4) for n in range(16)))
    step(scheduler)
    assert step(scheduler)[0] == pytest.approx(0.024)


def test_a_cached_prefix_skips_its_prefill():
    scheduler = scheduler_with()
    assert serve(scheduler, prompt("a", 1000)) == 0
    scheduler.add(Sequence(["a"] * 1000 + ["b"] * 12))
    assert step(scheduler)[0] == pytest.approx(0.02 + 20 / 20_000)
    assert scheduler.prefix_hit_tokens == 992


def test_a_block_is_reused_only_after_the_same_blocks_and_salt():
    scheduler = scheduler_with()
    serve(scheduler, Sequence(["a"] * 16 + ["b"] * 17))
    assert serve(scheduler, Sequence(["c"] * 16 + ["b"] * 17)) == 0
    assert serve(scheduler, Sequence(["a"] * 16 + ["b"] * 17, salt="other")) == 0
    assert serve(scheduler, Sequence(["a"] * 16 + ["b"] * 17)) == 32


def test_the_least_recently_used_prefix_is_evicted_first():
    scheduler = scheduler_with(context_tokens=64, kv_tokens=5 * BLOCK_TOKENS)
    for word in "abac":
        serve(scheduler, prompt(word, 33))
    assert serve(scheduler, prompt("a", 33)) == 32
    assert serve(scheduler, prompt("b", 33)) == 0


def test_the_newest_sequence_is_preempted_when_kv_runs_out_and_later_resumes():
    old, new = prompt("a", 32), prompt("b", 32)
    scheduler = scheduler_with(old, new, context_tokens=64, kv_tokens=64)
    assert step(scheduler)[1] == [old, new]
    assert step(scheduler)[1] == [old]
    assert (scheduler.preemptions, list(scheduler.waiting)) == (1, [new])
    scheduler.remove(old)
    assert step(scheduler)[1] == [new]
    assert scheduler.prompt_tokens == 64


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_arrivals_and_cancellations_keeps_its_limits_and_leaks_nothing(seed):
    rng = random.Random(seed)
    scheduler = scheduler_with(slots=4, context_tokens=128, kv_tokens=192, prefill_chunk_tokens=40)
    ends, arrivals = {}, 60
    while ends or arrivals:
        if arrivals and (not ends or rng.random() < 0.1):
            arrivals -= 1
            sequence = prompt(rng.choice("abc"), rng.randint(1, 70))
            ends[sequence] = len(sequence.tokens) + rng.randint(1, 58)
            scheduler.add(sequence)
        planned = scheduler.plan()
        assert len(scheduler.running) <= 4
        assert scheduler.kv.used_blocks <= 12
        if rng.random() < 0.01:
            cancelled = rng.choice(list(ends))
            del ends[cancelled]
            scheduler.remove(cancelled)
        for sequence in scheduler.finish(planned):
            sequence.tokens.append("out")
            if len(sequence.tokens) == ends[sequence]:
                del ends[sequence]
                scheduler.remove(sequence)
    assert scheduler.preemptions > 0
    assert (scheduler.kv.used_blocks, scheduler.running, scheduler.plan()) == (0, {}, None)
