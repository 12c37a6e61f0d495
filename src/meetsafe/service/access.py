"""Who may use the service, and what each client may see."""

import ipaddress
import re
import secrets
from dataclasses import dataclass

from fastapi import HTTPException, Request

from meetsafe.guard.verdict import Row

# With the rest of a row, an attacker can adjust an image, query by query, until it passes.
PLAIN_FIELDS = ("file", "error", "label", "class_name", "flagged", "seen", "frames", "frame_labels")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def without_scores(row: Row) -> Row:
    return {name: value for name, value in row.items() if name in PLAIN_FIELDS}


@dataclass(frozen=True, repr=False)
class Access:
    """The access rules of one service. `create_app` describes the attributes."""

    token: str | None
    operator_token: str | None
    scores: bool

    def __post_init__(self) -> None:
        if self.operator_token and (not self.token or self.token == self.operator_token):
            raise ValueError(
                "an operator's token needs a different token for clients; set MEETSAFE_TOKEN"
            )

    def refusal(self, request: Request) -> HTTPException | None:
        """Why this request is not allowed, if it is not."""
        if not self.token:
            # This stops DNS rebinding, where a web page points its own host name at this machine.
            name = re.sub(r":\d*$", "", request.headers.get("host", "localhost")).strip("[]")
            reason = "without a token, the service answers only to localhost; set MEETSAFE_TOKEN"
            return None if is_loopback(name) else HTTPException(403, reason)
        if _bears(request, self.token) or self.is_operator(request):
            return None
        fault = "wrong" if "authorization" in request.headers else "missing"
        reason = f"the token is {fault}; send it as `Authorization: Bearer TOKEN`"
        return HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})

    def admit(self, request: Request) -> None:
        if refused := self.refusal(request):
            raise refused

    def is_operator(self, request: Request) -> bool:
        return _bears(request, self.operator_token)

    def shows_scores(self, request: Request) -> bool:
        return self.scores or self.is_operator(request)


def _bears(request: Request, token: str | None) -> bool:
    if not token:
        return False
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Starlette reads headers as Latin-1, so this gives back the bytes that were sent.
    matches = secrets.compare_digest(given.encode("latin-1").strip(), token.encode())
    return matches and scheme.lower() == "bearer"
