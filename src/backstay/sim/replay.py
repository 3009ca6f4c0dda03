"""Send a workload to an OpenAI-compatible endpoint, open loop, at its recorded times."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass

import httpx
import msgspec

from backstay.records.problem import Problem
from backstay.sim.replay_answer import Broken, dig, read_answer, read_json, read_refusal
from backstay.sim.replay_prompts import Prompts
from backstay.sim.replay_tally import Tally
from backstay.sim.traces import TraceRequest

_LISTING_TIMEOUT_S = 10


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    url: str  # with no /v1
    model: str | None = None  # by default the first that the endpoint lists
    api_key: str | None = None
    speed: float = 1
    duration_s: float | None = None  # nothing is sent later than this; open answers still finish
    max_in_flight: int = 512  # further requests wait, which counts as the sender's lag
    timeout_s: float = 600  # for one whole answer
    users: int = 0  # requests that name no user take turns among this many
    ignore_eos: bool = True  # so that answers run to their recorded length
    seed: int | None = None  # of the prompts' text; by default a new one


async def replay(
    requests: Iterable[TraceRequest], settings: ReplaySettings, tally: Tally | None = None
) -> Tally:
    """Send `requests`, which come in order of time and may be endless, and wait for the answers.

    Cancelling this closes the open requests, and `tally` then holds the results so far.
    """
    tally = tally or Tally()
    model = settings.model or await choose_model(settings)
    prompts = Prompts(secrets.randbits(64) if settings.seed is None else settings.seed)
    places = asyncio.Semaphore(settings.max_in_flight)
    async with _client(settings) as client:
        start_s = tally.started_s = time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                for number, request in enumerate(requests):
                    offset_s = request.time_s / settings.speed
                    if settings.duration_s is not None and offset_s >= settings.duration_s:
                        break
                    await asyncio.sleep(start_s + offset_s - time.monotonic())
                    if not await _take(places, start_s, settings.duration_s):
                        break
                    body = _body(request, number, prompts, model, settings)
                    sending = _send(client, body, start_s + offset_s, settings.timeout_s, tally)
                    group.create_task(sending).add_done_callback(lambda _: places.release())
        finally:
            tally.ended_s = time.monotonic()
    return tally


async def choose_model(settings: ReplaySettings) -> str:
    """The model to ask for, once the endpoint has shown that it is there and takes the key."""
    url = f"{settings.url}/v1/models"
    try:
        async with (
            asyncio.timeout(_LISTING_TIMEOUT_S),
            _client(settings) as client,
            client.stream("GET", "/v1/models") as response,
        ):
            listing = await read_json(response)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        cause = "fails its certificate check" if "CERTIFICATE" in str(error) else "does not answer"
        raise Problem(f"{url} {cause}; start the endpoint, or mend --url") from None
    if response.status_code == 401:
        raise Problem(f"{url} answers 401; pass a key that it knows with --api-key")
    model = settings.model or dig(listing, "data", 0, "id")
    if not model or not isinstance(model, str) or not model.isprintable():
        cause = f"answers {response.status_code} and lists no model"
        raise Problem(f"{url} {cause}; wait until one is loaded, or pass --model")
    return model


def _client(settings: ReplaySettings) -> httpx.AsyncClient:
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    if settings.api_key:
        headers["authorization"] = f"Bearer {settings.api_key}"
    # Engines close an idle connection after 5 s. A transport of our own also keeps out the
    # environment's proxy, whose delay would be measured as the endpoint's.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2)
    transport = httpx.AsyncHTTPTransport(limits=limits)
    return httpx.AsyncClient(
        base_url=settings.url, headers=headers, transport=transport, timeout=None
    )


async def _take(places: asyncio.Semaphore, start_s: float, duration_s: float | None) -> bool:
    """Wait for a place among the requests in flight, but not past the replay's end."""
    try:
        async with asyncio.timeout(duration_s and start_s + duration_s - time.monotonic()):
            return await places.acquire()
    except TimeoutError:
        return False


def _body(
    request: TraceRequest, number: int, prompts: Prompts, model: str, settings: ReplaySettings
) -> bytes:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompts.text(request)}],
        "max_tokens": max(request.output_tokens, 1),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if settings.ignore_eos:
        body["ignore_eos"] = True
    if request.user or settings.users:
        body["user"] = request.user or f"user-{number % settings.users + 1}"
    return msgspec.json.encode(body)


async def _send(
    client: httpx.AsyncClient, body: bytes, due_s: float, timeout_s: float, tally: Tally
) -> None:
    sent_s = time.monotonic()
    tally.sent += 1
    tally.sender_lag.add(sent_s - due_s)
    refusal = None
    try:
        async with (
            asyncio.timeout(timeout_s),
            client.stream("POST", "/v1/chat/completions", content=body) as response,
        ):
            if response.status_code == 200:
                await read_answer(response, sent_s, tally)
            else:
                refusal = await read_refusal(response)
    except Broken as broken:
        tally.add_break(str(broken))
    except TimeoutError:
        tally.add_break("sender_timeout")
    except httpx.ConnectError:
        tally.add_break("unreachable")
    except (httpx.HTTPError, OSError):
        tally.add_break("connection_lost")
    except asyncio.CancelledError:
        tally.cancelled += 1
        raise
    else:
        if refusal:
            tally.add_refusal(refusal)
        else:
            tally.completed += 1
            tally.total.add(time.monotonic() - sent_s)
