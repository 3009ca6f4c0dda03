import random

import pytest

from backstay.wire import sse


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_the_same_events_come_out_however_the_bytes_are_cut(newline):
    lines = ([b"data: {}"], [b": ping"], [b"event: x", "data: 你好".encode(), b"data: 2"])
    events = [newline.join([*each, b"", b""]) for each in lines] * 3
    stream, rng = b"".join(events), random.Random(0)
    for _ in range(300):
        cuts = sorted(rng.sample(range(1, len(stream)), rng.randrange(30)))
        splitter = sse.EventSplitter()
        pieces = [stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert [event for piece in pieces for event in splitter.feed(piece)] == events
    assert sse.field(events[2], b"data") == "你好\n2".encode()


def test_an_endless_event_is_refused():
    splitter = sse.EventSplitter()
    with pytest.raises(sse.EventTooLarge):
        for _ in range(17):
            splitter.feed(b"x" * 2**20)
