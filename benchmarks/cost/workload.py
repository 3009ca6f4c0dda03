"""What callers ask and what replicas answer. A ticket number ties each answer to its request."""

import json
import random

MODEL = "bench-model"
ANSWER_TOKENS = 40
_TICKET = "########"
_USER = "@@"
_USERS = 50
_SENTENCES = (
    "Our nightly export has been finishing about two hours late since the start of the month.",
    "The first thing to check is whether the amount of data grew or the job itself got slower.",
    'The log says "waiting for lock" a few hundred times, mostly between two and three o\'clock.',
    "That usually means another process holds the same table, such as a backup or a report.",
    "Could you explain what changed, in words that I can pass on to the finance team?",
    "There are three options:\n- move the backup,\n- read from a copy,\n- export in batches.",
    "We tried batches of 5,000 rows last year, but nobody wrote down how well that worked.",
    "A copy costs more each month, although it would also protect you if the main disk failed.",
    "Please keep the summary short, and put the decision that we need at the very top.",
    "If the delay comes back after the change, compare the query plans from before and after.",
)
_WORDS = [f" {word}" for word in " ".join(_SENTENCES).split() if word.isalpha()]


def token(ticket: int, index: int) -> str:
    return _WORDS[(ticket + index) % len(_WORDS)]


_ANSWER = "".join(_WORDS[: ANSWER_TOKENS - 2])


def answer(ticket: int) -> str:
    return f"Ticket {ticket}:{_ANSWER}"


def ticket_of(message: str) -> int:
    return int(message[-len(_TICKET) :])


def prompt_tokens(messages: list[str]) -> int:
    return sum(map(len, messages)) // 4


def _conversation(size_bytes: int) -> list[dict[str, str]]:
    """A system message and an odd number of turns, of about this size as JSON."""
    rng = random.Random(size_bytes)
    turns = 1 + 2 * (size_bytes // 4096)
    roles = ["system", *(("user", "assistant")[turn % 2] for turn in range(turns))]
    messages = []
    for role in roles:
        room = size_bytes // len(roles)
        text = ""
        while len(text) < room:
            text += rng.choice(_SENTENCES) + " "
        # Every message holds the ticket, so no cache of prompts or their sizes can hit.
        message = {"role": role, "content": f"{text[:room]} Ticket {_TICKET}"}
        excess = len(json.dumps(message)) + len(", ") - room
        messages.append({"role": role, "content": f"{text[: room - excess]} Ticket {_TICKET}"})
    return messages


class Chat:
    """HTTP chat requests of one size, which differ in their ticket and user."""

    def __init__(self, port: int, key: str, size_bytes: int, *, stream: bool) -> None:
        fields: dict[str, object] = {
            "model": MODEL,
            "messages": [],
            "max_tokens": 4096 if stream else 256,
            "temperature": 0.7,
            "user": f"user-{_USER}",
        }
        if stream:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        fields["messages"] = messages = _conversation(size_bytes - len(json.dumps(fields)))
        self.prompt_tokens = prompt_tokens([message["content"] for message in messages])
        body = json.dumps(fields)
        request = (
            "POST /v1/chat/completions HTTP/1.1\r\n"
            f"Host: 127.0.0.1:{port}\r\n"
            "Accept: application/json\r\n"
            "Content-Type: application/json\r\n"
            "User-Agent: cost-benchmark\r\n"
            f"Authorization: Bearer {key}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}"
        )
        *self._pieces, self._tail = request.encode().split(_TICKET.encode())

    def request(self, ticket: int) -> bytes:
        tail = self._tail.replace(_USER.encode(), b"%02d" % (ticket % _USERS))
        return (b"%08d" % ticket).join([*self._pieces, tail])
