"""Who may ask, and how much. These checks come before any of a request's body is read."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"


@dataclass(frozen=True, kw_only=True)
class Limits:
    request_bytes: int = 2**30
    waiting_requests: int = 128


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """With a token, /v1 needs it. Without one, only this machine's own pages may ask."""

    def __init__(self, app: ASGIApp, *, token: str | None, local: bool, limits: Limits) -> None:
        self._app, self._token, self._local, self._limits = app, token, local, limits
        self._waiting = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["Content-Security-Policy"] = _POLICY
                headers["X-Content-Type-Options"] = "nosniff"
                headers["Cache-Control"] = "no-store"
            await send(message)

        if refusal := self._refusal(scope, Headers(scope=scope)):
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await answer(scope, receive, send_safely)
        is_work = scope["method"] == "POST"
        self._waiting += is_work
        try:
            await self._app(scope, self._within_limit(receive), send_safely)
        finally:
            self._waiting -= is_work

    def _refusal(self, scope: Scope, headers: Headers) -> HTTPException | None:
        host = headers.get("host", "")
        is_own_page = headers.get("origin", f"http://{host}") == f"http://{host}"
        if self._local and not (is_own_page and _names_loopback(host)):
            return HTTPException(403, "This server answers only its own pages, on this machine.")
        if self._token and scope["path"].startswith("/v1"):
            given = headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, f"Bearer {self._token}".encode()):
                detail = "Send the server's token, as `Authorization: Bearer TOKEN`."
                return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > self._limits.request_bytes:
            return self._too_large()
        if scope["method"] == "POST" and self._waiting >= self._limits.waiting_requests:
            detail = f"{self._waiting} requests are waiting already. Try again in a moment."
            return HTTPException(503, detail, {"Retry-After": "2"})
        return None

    def _within_limit(self, receive: Receive) -> Receive:
        """A chunked request states no length."""
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._limits.request_bytes:
                raise self._too_large()
            return message

        return counting

    def _too_large(self) -> HTTPException:
        size = self._limits.request_bytes / 2**20
        return HTTPException(413, f"A request may hold {size:g} MB. Send fewer files at a time.")


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
