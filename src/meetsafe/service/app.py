"""The routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from meetsafe import __version__
from meetsafe.guard.core import Guard
from meetsafe.service import schema
from meetsafe.service.access import refusal
from meetsafe.service.batcher import Batcher
from meetsafe.service.intake import Intake
from meetsafe.service.limits import Limits
from meetsafe.service.monitor import Monitor

PAGE = Path(__file__).with_name("page")
PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; img-src blob: data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)
# An attacker who can see these can adjust an image, query by query, until it passes.
SCORES = ("p_value", "score", "signal")


def create_app(
    guard: Guard, *, token: str | None = None, scores: bool = False, limits: Limits | None = None
) -> FastAPI:
    """Make the service for a guard.

    Args:
        guard: What `fit` or `load` returned.
        token: The bearer token that clients must send. Without one, only requests addressed to
            localhost are answered.
        scores: Include each image's score, p-value and signal in replies.
        limits: How much to accept; by default, `Limits()`.

    Returns:
        An ASGI app. Its server must send lifespan events, and should close idle connections.
    """
    intake = Intake(limits or Limits())
    monitor = Monitor(guard, lambda: len(intake.open))
    batcher = Batcher(guard, monitor.judged)
    hidden = () if scores else SCORES
    # It only describes the token on the OpenAPI page; `admit` checks it.
    secured = [Depends(HTTPBearer(auto_error=False))] if token else []

    @asynccontextmanager
    async def judging(app: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(batcher.run())
        yield
        worker.cancel()

    app = FastAPI(title="MeetSafe", version=__version__, lifespan=judging, redoc_url=None)

    def admit(request: Request) -> None:
        if refused := refusal(request, token):
            raise refused

    async def scanned(request: Request) -> JSONResponse:
        admit(request)
        with intake.admitted(request):
            rows = await batcher.rows(await intake.files(request))
        reply = {"results": [{k: v for k, v in row.items() if k not in hidden} for row in rows]}
        if all("error" in row for row in rows):
            return JSONResponse({"detail": "{file}: {error}".format(**rows[0]), **reply}, 422)
        return JSONResponse(reply)

    @app.post(
        "/v1/scan",
        response_model=schema.Results,
        responses=schema.refusals(),
        dependencies=secured,
        openapi_extra=schema.scan_request(intake.limits),
    )
    async def scan(request: Request) -> Response:
        """Classify images and flag those that look attacked. One that fails gets an `error`."""
        status = 500
        try:
            with monitor.seconds.time():
                response = await scanned(request)
            status = response.status_code
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            monitor.requests.labels(status).inc()

    @app.get("/healthz")
    async def health(request: Request) -> schema.Health:
        """Check that the service is up. Drift is reported only to clients that may scan."""
        notice = None if refusal(request, token) else monitor.drift.notice
        return schema.Health(status="ok", drift=None if notice is None else str(notice))

    @app.get(
        "/metrics",
        response_class=PlainTextResponse,
        responses=schema.refusals(401, 403),
        dependencies=secured,
    )
    async def metrics(request: Request) -> Response:
        """Get the metrics, in Prometheus's text format."""
        admit(request)
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})

    @app.get("/page.js", include_in_schema=False)
    async def script() -> Response:
        return FileResponse(PAGE / "page.js", media_type="text/javascript")

    return app
