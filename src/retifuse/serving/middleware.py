"""Access control, and limits on the size, the speed and the number of requests."""

import asyncio
import ipaddress
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

WORKSPACE_PREFIX = "/v1/workspace"
_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"
_MIN_BYTES_PER_SECOND = 1024
_UPLOAD_ROUTES = ("/predict", "/pictures", "/heatmap", "/files")  # these write their body to disk
_RETRY, _CLOSE = {"Retry-After": "2"}, {"Connection": "close"}


@dataclass(frozen=True, kw_only=True)
class Limits:
    request_bytes: int = 2**30
    json_bytes: int = 16 * 2**20
    waiting_requests: int = 128
    open_uploads: int = 128
    stall_seconds: float = 30


@dataclass(frozen=True, kw_only=True)
class Access:
    """The routes of the workspace always need the token."""

    token: str = field(repr=False)
    is_api_open: bool = False  # the routes that store nothing need no token
    is_loopback: bool = True  # requests from other hosts and other web pages are refused


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class RequestLimiter:
    """A request counts as waiting only once it has arrived, so slow uploads block no others."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._waiting = limits, 0
        self._reads: dict[asyncio.Timeout, float] = {}  # pending reads, and their deadlines

    @property
    def trouble(self) -> str:
        if self._waiting < self._limits.waiting_requests:
            return ""
        return f"{self._waiting} requests are waiting already; try again in a moment"

    @property
    def request_bytes(self) -> int:
        return self._limits.request_bytes

    def check(self, size: int = 0, is_upload: bool = True) -> None:
        """Raises if a request of this size would be refused now."""
        self._check_size(size, is_upload)
        if self.trouble:
            raise HTTPException(503, f"{self.trouble}.", _RETRY)

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Counts this request as waiting, or raises if too many are."""
        self.check()
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    def limit_body(self, receive: Receive, is_upload: bool = True) -> Receive:
        """Ends an upload that is too large, has stalled, or is slower than the minimum rate."""
        received, allowance = 0, self._limits.stall_seconds
        now = asyncio.get_running_loop().time

        async def limited() -> Message:
            nonlocal received, allowance
            deadline = now() + allowance
            message = await self._read(receive, deadline)
            size = len(message.get("body", b""))
            received += size
            self._check_size(received, is_upload)  # a chunked request states no length
            allowance = deadline - now() + size / _MIN_BYTES_PER_SECOND
            allowance = min(allowance, self._limits.stall_seconds)
            return message

        return limited

    async def _read(self, receive: Receive, deadline: float) -> Message:
        if len(self._reads) >= self._limits.open_uploads:
            slowest = min(self._reads, key=self._reads.__getitem__)
            del self._reads[slowest]
            if not slowest.expired():
                slowest.reschedule(0)
        timeout = asyncio.timeout_at(deadline)
        self._reads[timeout] = deadline
        try:
            async with timeout:
                return await receive()
        except TimeoutError:
            if timeout in self._reads:
                detail = "The upload has stalled. Check the connection, and send it again."
                raise HTTPException(408, detail, _CLOSE) from None
            detail = "Too many uploads are open, and this was the slowest. Send it again."
            raise HTTPException(503, detail, _RETRY | _CLOSE) from None
        finally:
            self._reads.pop(timeout, None)

    def _check_size(self, size: int, is_upload: bool) -> None:
        limit = (
            self.request_bytes if is_upload else min(self.request_bytes, self._limits.json_bytes)
        )
        if size > limit:
            detail = f"A request may hold at most {limit / 2**20:g} MB. Send fewer files at a time."
            raise HTTPException(413, detail)


class AccessMiddleware:
    """Checks the token, the origin and the size of a request before its body is read."""

    def __init__(self, app: ASGIApp, *, access: Access, limiter: RequestLimiter) -> None:
        self._app, self._access, self._limiter = app, access, limiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["Content-Security-Policy"] = _POLICY
                headers["X-Content-Type-Options"] = "nosniff"
                headers["Cross-Origin-Resource-Policy"] = "same-origin"  # an <img> sends no Origin
                headers["Cache-Control"] = "no-store"
            await send(message)

        headers = Headers(scope=scope)
        try:
            self._check_access(scope["path"], headers)
            if scope["method"] == "POST":
                is_upload = scope["path"].endswith(_UPLOAD_ROUTES)
                self._limiter.check(int(headers.get("content-length", 0)), is_upload)
                receive = self._limiter.limit_body(receive, is_upload)
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            return await response(scope, receive, send_with_headers)
        return await self._app(scope, receive, send_with_headers)

    def _check_access(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "")
        is_same_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
        if self._access.is_loopback and not (is_same_origin and _names_loopback(host)):
            raise HTTPException(403, "This server answers only its own pages, on this machine.")
        if path.startswith(WORKSPACE_PREFIX if self._access.is_api_open else "/v1"):
            given = headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, f"Bearer {self._access.token}".encode()):
                detail = (
                    "Send the server's token as `Authorization: Bearer TOKEN`. It is the value of "
                    "RETIFUSE_TOKEN, or else the end of the address that `retifuse serve` printed."
                )
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
