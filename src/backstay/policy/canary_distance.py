"""How far apart two answers to the canary are, in logprob."""

from collections.abc import Sequence

from backstay.records.canary import Sample, Step

EXACT = 0.01  # an idle replica repeats itself to within this
DRIFT = 0.3  # a shared batch moves a logprob by about 0.1, and may move both answers
GROSS = 1.0
UNRELATED = 20.0
_FEWEST_TO_REPEAT = 5


def distance(one: Sample, other: Sample) -> float:
    """The most that a chosen token's logprob moved, up to the place where the texts part.

    A near-tie that fell the other way is therefore small, however different the rest is.
    """
    most = 0.0
    for ours, theirs in zip(one.steps, other.steps, strict=False):
        most = max(most, _moved(ours, theirs), _moved(theirs, ours))
        if ours.token != theirs.token:
            break
    return min(most, UNRELATED)


def _moved(step: Step, other: Step) -> float:
    if step.logprob is None or other.logprob is None:
        return 0 if (step.token, step.logprob) == (other.token, other.logprob) else UNRELATED
    if step.token == other.token:
        return abs(step.logprob - other.logprob)
    if step.token in other.rivals:
        return abs(step.logprob - other.rivals[step.token])
    # It is no likelier there than the last one listed.
    return step.logprob - min(other.rivals.values(), default=other.logprob)


def is_degenerate(sample: Sample, baseline: Sample | None) -> bool:
    """Repetition alone may be a model's nature, so it needs null logprobs or a varied baseline."""
    if not _repeats(sample):
        return False
    has_nulls = any(step.logprob is None for step in sample.steps)
    return has_nulls or (baseline is not None and not _repeats(baseline))


def _repeats(sample: Sample) -> bool:
    steps = sample.steps
    return len(steps) >= _FEWEST_TO_REPEAT and len({step.token for step in steps}) <= 2


def majority(samples: Sequence[Sample]) -> Sample | None:
    """An answer that more than half share, and at least two."""
    for sample in sorted(samples, key=lambda each: not each.idle):
        votes = sum(distance(sample, other) <= DRIFT for other in samples)
        if votes >= 2 and votes * 2 > len(samples):
            return sample
    return None
