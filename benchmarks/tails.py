"""What ejection and hedging do to the slowest answers, simulated: `python -m benchmarks.tails`."""

from statistics import median

from tests.support.tails import percentile, with_a_slow_replica, with_late_first_tokens

SEEDS = range(3)
REQUESTS = 10_000


def span(values, unit, digits=2):
    return (
        f"{median(values):.{digits}f}{unit} ({min(values):.{digits}f} to {max(values):.{digits}f})"
    )


def slow_replicas():
    print("| Load | p99 against healthy, no ejection | With ejection |\n|---|---|---|")
    for engine, stream in (("vllm", True), ("vllm", False), ("sglang", False)):
        cells = []
        for ejects in (False, True):
            runs = [
                with_a_slow_replica(s, engine=engine, stream=stream, ejects=ejects) for s in SEEDS
            ]
            cells.append(span([after_s / healthy_s for healthy_s, after_s in runs], "x"))
        print(f"| {'Streams' if stream else 'Plain calls'}, {engine} | {' | '.join(cells)} |")


def late_first_tokens():
    print("\n| Delayed by 5 s | Hedging | Median | p99.9 | Attempts added |\n|---|---|---|---|---|")
    for share, hedges in ((0.01, False), (0.01, True), (0, True)):
        runs = [with_late_first_tokens(s, REQUESTS, late_share=share, hedges=hedges) for s in SEEDS]
        cells = [span([percentile(waits, at) for waits, _ in runs], " s") for at in (50, 99.9)]
        cells.append(span([100 * added for _, added in runs], "%", 1))
        print(f"| {share:.0%} | {'On' if hedges else 'Off'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    slow_replicas()
    late_first_tokens()
