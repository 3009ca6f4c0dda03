from pathlib import Path

import pytest

from backstay.wire.answers import Answer, Event
from backstay.wire.apis import CHAT, MESSAGES, RESPONSES
from backstay.wire.sse import EventSplitter
from tests.support.scripted import delta, event

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "engines"


def read(api, *events):
    answer = Answer(api)
    return answer, [answer.read_event(each) for each in events]


def test_only_events_with_output_are_tokens():
    pieces = (delta("", role="assistant"), delta("a"), delta(reasoning="b"), delta(audio={"a": 1}))
    answer, kinds = read(CHAT, *pieces, b": ping\n\n", delta(finish="stop"))
    assert kinds == [Event.OTHER, *[Event.TOKEN] * 3, Event.COMMENT, Event.OTHER]
    assert answer.finished


@pytest.mark.parametrize(
    ("reason", "finished"), [("end_turn", True), (None, False), ("abort", False)]
)
def test_a_message_finishes_only_with_a_normal_stop_reason(reason, finished):
    ending = event({"type": "message_delta", "delta": {"stop_reason": reason}}, "message_delta")
    assert read(MESSAGES, ending, event({"type": "message_stop"}))[0].finished == finished


@pytest.mark.parametrize(
    ("kind", "status", "finished"),
    [
        ("completed", "completed", True),
        ("incomplete", "incomplete", True),
        ("completed", "cancelled", False),
        ("failed", "failed", False),
    ],
)
def test_a_response_finishes_only_with_a_normal_status(kind, status, finished):
    ending = event({"type": f"response.{kind}", "response": {"status": status}})
    assert read(RESPONSES, ending)[0].finished == finished


def test_an_abort_is_found_in_a_body_too_large_to_decode_but_not_in_its_text():
    for text, finished in (
        (b'"finish_reason":"abort"', False),
        (rb'"a":",\"finish_reason\":\"abort\""', True),
    ):
        answer = Answer(CHAT)
        answer.read_piece(b'{"choices":[{' + text[:9], last=False)
        answer.read_piece(text[9:] + b"}]}", last=True)
        assert answer.finished == finished


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the recorded replies of real engines are absent")
@pytest.mark.parametrize(
    ("name", "output_tokens"),
    [("llama_stream", 44), ("vllm_stream", 6), ("transformers_serve_stream", None)],
)
def test_recorded_streams_of_real_engines_finish(name, output_tokens):
    data = (SAMPLES / f"{name}.txt").read_bytes()
    answer, _ = read(CHAT, *EventSplitter().feed(data[data.index(b"data:") :]))
    assert (answer.finished, answer.output_tokens) == (True, output_tokens)
