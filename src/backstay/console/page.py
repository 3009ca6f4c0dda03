"""Serves the console's own files, which hold no data, and tells the page what it may do."""

from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, Request, Response
from msgspec import Struct
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from backstay.console import guard
from backstay.console.control import Control
from backstay.console.replies import documented, json_reply

STATIC = Path(__file__).with_name("static")
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # kept, but asked about again, so that an upgrade shows
}
# A machine's own table of types may be wrong, and a browser then runs no module.
_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
}


class Access(Struct):
    token: guard.Token | None  # the one that was sent, if it is known
    may_read: bool
    may_change: bool


class PageFeature:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._files = {path.name: path for path in STATIC.iterdir() if path.suffix in _TYPES}
        # Found and not imported, as only its script is used.
        if (plotly := find_spec("plotly")) and plotly.origin:
            self._files["plotly.js"] = Path(plotly.origin).parent / "package_data/plotly.min.js"
        self.router = APIRouter()
        self.router.get("/", include_in_schema=False)(self.page)
        self.router.get(guard.FILES + "{name}", include_in_schema=False)(self.file)
        described = documented(Access, "Whoever asks is answered.")
        self.router.get(guard.ACCESS, responses={200: described})(self.access)

    async def page(self, request: Request) -> Response:
        return await self.file("index.html", request)

    async def file(self, name: str, request: Request) -> Response:
        try:
            path = self._files[name]
            reply = StaticFiles().file_response(path, path.stat(), request.scope)
        except (KeyError, OSError):
            raise HTTPException(404) from None
        reply.headers.update(_HEADERS | {"content-type": _TYPES[path.suffix]})
        return reply

    async def access(self, request: Request) -> Response:
        """What a request with these headers may do."""
        config, headers = self._control.config, Headers(scope=request.scope)
        may_read, may_change = (not guard.refusal(config, m, headers) for m in ("GET", "POST"))
        return json_reply(Access(guard.token_of(config, headers), may_read, may_change))

    async def run(self) -> None:
        """It has no work in the background."""
