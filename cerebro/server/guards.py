"""What every request passes before it is routed: the token, and the limit on its body."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 1 << 20

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Guards:
    """ASGI middleware that checks an API request's token and size, and sets security headers."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        async def receive_again() -> Message:
            return read.pop(0) if read else await receive()

        read: list[Message] = []
        app = self._app
        if scope["type"] == "http" and f"{scope['path']}/".startswith("/api/"):
            if not self._has_token(scope):
                detail = 'Send the server\'s token in the header "Authorization: Bearer TOKEN".'
                app = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
            elif not await _read_body(receive, read):
                detail = f"The body is over the limit of {MAX_BODY_BYTES:,} bytes."
                app = JSONResponse({"detail": detail}, 413)
        await app(scope, receive_again, send_with_headers)

    def _has_token(self, scope: Scope) -> bool:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = secrets.compare_digest(token.strip().encode("latin-1"), self._token)
        return matches and scheme.lower() == "bearer"


async def _read_body(receive: Receive, read: list[Message]) -> bool:
    """Read the body into `read`. False as soon as it is too long, whatever its headers claim."""
    size = 0
    while size <= MAX_BODY_BYTES and (not read or read[-1].get("more_body")):
        read.append(await receive())
        size += len(read[-1].get("body", b""))
    return size <= MAX_BODY_BYTES
