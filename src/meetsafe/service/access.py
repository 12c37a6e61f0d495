"""Who may use the service."""

import ipaddress
import re
import secrets

from fastapi import HTTPException, Request


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def refusal(request: Request, token: str | None) -> HTTPException | None:
    """Why this request is not allowed, if it is not."""
    if not token:
        # This stops DNS rebinding, where a web page points its own host name at this machine.
        name = re.sub(r":\d*$", "", request.headers.get("host", "localhost")).strip("[]")
        reason = "without a token, the service answers only to localhost; set MEETSAFE_TOKEN"
        return None if is_loopback(name) else HTTPException(403, reason)
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Starlette reads headers as Latin-1, so this gives back the bytes that were sent.
    matches = secrets.compare_digest(given.encode("latin-1").strip(), token.encode())
    if matches and scheme.lower() == "bearer":
        return None
    reason = "send the token as `Authorization: Bearer TOKEN`"
    return HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})
