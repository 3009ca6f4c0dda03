"""A head that is known must be read just as the parser would have read it."""

import random

import pytest

from backstay.config.schema import Limits
from backstay.config.schema import Tenant as TenantConfig
from backstay.gateway import inbound
from backstay.gateway.call import BodyBudget
from backstay.policy.tenant import Tenant

HEADS = [
    b"POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: %b\r\nX-Key: 1\r\n\r\n",
    b"POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: %b\r\nX-Key: 2\r\n\r\n",
    b"POST /a HTTP/1.1\r\nX-Content-Length: 3\r\ncontent-length:%b\r\n\r\n",
    b"\r\nPOST /b HTTP/1.1\r\ncontent-length: %b\r\n\r\n",
    b"POST /a HTTP/1.1\r\nContent-Length: %b\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n",
]
ODD_LENGTHS = [b"", b"+5", b"5 ", b"05", b"5,5", b"9999", b"5\r\nTransfer-Encoding: chunked"]


def read(pieces):
    """Each call, and how many heads were screened."""
    calls, screened = [], []
    tenant = Tenant("t", TenantConfig(keys=["k"]), Limits(), 0)

    def screen(call):
        call.tenant = tenant
        screened.append(call)

    def take(call):
        headers = {k: v for k, v in call.headers.items() if k != b"content-length"}
        calls.append(call.refusal.code if call.refusal else (call.path, headers, bytes(call.body)))

    reader = inbound.CallReader(BodyBudget(10**6, 200, shared=False), 200, screen, take)
    for piece in pieces:
        reader.feed(piece, True)
    return calls, len(screened)


def conversation(draw):
    head, pieces = draw.choice(HEADS), [b""]
    for _ in range(12):
        head = draw.choice(HEADS) if draw.random() < 0.2 else head
        body = draw.choice([b"", b"hello", b"x" * 150, head % b"5" + b"inner"])
        length = draw.choice(ODD_LENGTHS) if draw.random() < 0.06 else b"%d" % len(body)
        whole = head % length + body
        cut = draw.choice([len(whole), len(whole) - len(body), draw.randrange(len(whole))])
        pieces[-1] += whole[:cut]
        pieces.append(whole[cut:])
        if draw.random() < 0.8:
            pieces.append(b"")
    return list(filter(None, pieces))


@pytest.mark.parametrize("seed", range(4))
def test_known_heads_give_the_calls_that_parsing_gives(seed, monkeypatch):
    draw = random.Random(seed)
    conversations = [conversation(draw) for _ in range(300)]
    quick = list(map(read, conversations))
    monkeypatch.setattr(inbound, "learn", lambda *_: None)
    parsed = list(map(read, conversations))
    assert [calls for calls, _ in quick] == [calls for calls, _ in parsed]
    assert sum(count for _, count in quick) < 0.9 * sum(count for _, count in parsed)
