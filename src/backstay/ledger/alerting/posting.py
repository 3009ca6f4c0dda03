"""Posts one message to a webhook or to Alertmanager."""

import asyncio
import functools
import logging
import ssl
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import msgspec

from backstay import __version__
from backstay.config.alerts import Receiver
from backstay.ledger.alerting.book import Message

if TYPE_CHECKING:
    import httpx

TIMEOUT_S = 10.0
_API = "/api/v2/alerts"
_MISSED_REPEATS = 4  # after which Alertmanager ends an alert by itself

logging.getLogger("httpx").setLevel(logging.WARNING)  # below that, it logs every URL


async def post(receiver: Receiver, message: Message, now: float) -> str:
    """Why it failed, in words that hold nothing of the URL or the reply; empty if it did not."""
    import httpx

    headers = {"content-type": "application/json"}
    if receiver.token:
        headers["authorization"] = f"Bearer {receiver.token}"
    try:
        url, body = httpx.URL(receiver.url), _for_webhook(message)
        if receiver.kind == "alertmanager":
            url = url.copy_with(path=url.path.rstrip("/").removesuffix(_API) + _API)
            body = _for_alertmanager(message, now)
        elif not message.repeat_s:
            headers["idempotency-key"] = f"{message.alert.id}-{message.status}"
        async with (
            asyncio.timeout(TIMEOUT_S),
            client() as http,
            http.stream("POST", url, content=body, headers=headers) as reply,
        ):
            return "" if reply.is_success else f"it answered {reply.status_code}"
    except TimeoutError:
        return f"it did not answer within {TIMEOUT_S:g} s"
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        return why_failed(error)


def client() -> "httpx.AsyncClient":
    """It follows no redirect and uses no proxy. The caller sets the deadline."""
    import httpx

    headers = {"user-agent": f"backstay/{__version__}"}
    return httpx.AsyncClient(verify=_trust(), trust_env=False, timeout=None, headers=headers)


def why_failed(error: Exception) -> str:
    """An error's own message may quote the URL."""
    import httpx

    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its certificate is not trusted (SSL_CERT_FILE can name an authority)"
    if isinstance(error, httpx.ConnectError):
        return "no connection could be made"
    return f"the exchange failed ({type(error).__name__})"


@functools.cache
def _trust() -> ssl.SSLContext:
    return ssl.create_default_context()


def _for_webhook(message: Message) -> bytes:
    alert, is_resolved = message.alert, message.status == "resolved"
    text = f"{message.status.upper()} {alert.name} on {alert.source}, for {alert.recipient}: "
    text += f"It was: {alert.summary}" if is_resolved else f"{alert.summary} {alert.action}"
    said = msgspec.structs.asdict(alert)
    del said["deliveries"]
    said["resolved_s"] = alert.resolved_s if is_resolved else None
    # Chat services show `text`, and would read <...> in it as a link or a mention.
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return msgspec.json.encode({"status": message.status, **said, "text": text})


def _for_alertmanager(message: Message, now: float) -> bytes:
    alert = message.alert
    labels = {
        "alertname": alert.name,
        "severity": alert.severity,
        "objective": alert.objective,
        "recipient": alert.recipient,
        "instance": alert.source,
    }
    ends_s = max(now, alert.started_s) + _MISSED_REPEATS * (message.repeat_s or 0)
    if message.status == "resolved":
        ends_s = alert.resolved_s or now
    posted = {
        "labels": {name: value for name, value in labels.items() if value},
        "annotations": {"summary": alert.summary, "action": alert.action, "clears": alert.clears},
        "startsAt": datetime.fromtimestamp(alert.started_s, UTC),
        "endsAt": datetime.fromtimestamp(ends_s, UTC),
    }
    return msgspec.json.encode([posted])
