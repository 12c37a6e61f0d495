"""The routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from meetsafe import __version__
from meetsafe.guard.core import Guard, judge_of
from meetsafe.guard.verdict import Row
from meetsafe.service import pages, schema
from meetsafe.service.access import Access, without_scores
from meetsafe.service.batcher import Batcher
from meetsafe.service.intake import Intake
from meetsafe.service.limits import Limits
from meetsafe.service.metrics import Metrics
from meetsafe.service.traffic import Traffic
from meetsafe.service.trials import Trials


def create_app(
    guard: Guard,
    *,
    token: str | None = None,
    operator_token: str | None = None,
    scores: bool = False,
    limits: Limits | None = None,
) -> FastAPI:
    """Make the service for a guard.

    Args:
        guard: What `fit` or `load` returned.
        token: The bearer token that clients must send. Without one, only requests addressed to
            localhost are answered.
        operator_token: A second token, whose holder always sees scores and may try any number of
            images.
        scores: Show every client each image's score, p-value, signal and sentinel's class, and the
            traffic by signal and by class.
        limits: How much to accept; by default, `Limits()`.

    Returns:
        An ASGI app. Its server must send lifespan events, and should close idle connections.

    Raises:
        ValueError: `operator_token` is given, and `token` is missing or the same.
    """
    scorer, limits = judge_of(guard).scorer, limits or Limits()
    access = Access(token, operator_token, scores)
    intake, trials, history = Intake(limits), Trials(limits.trials), Traffic(scorer, limits)
    meters = Metrics(scorer, history.drift, lambda: len(intake.open))
    batcher = Batcher(guard, meters.batch)
    # It only describes the token in the OpenAPI schema; `access` checks it.
    secured = [Depends(HTTPBearer(auto_error=False))] if token else []

    @asynccontextmanager
    async def judging(app: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(batcher.run())
        yield
        worker.cancel()

    app = FastAPI(
        title="MeetSafe", version=__version__, lifespan=judging, docs_url=None, redoc_url=None
    )
    app.include_router(pages.router)

    async def scanned(request: Request, *, trial: bool) -> Response:
        with meters.request():
            access.admit(request)
            with intake.admitted(request):
                files = await intake.files(request)
                if trial and not access.is_operator(request):
                    trials.take(len(files))
                rows = await batcher.rows(files)
            for stream, counts in history.record(rows, trial=trial).items():
                meters.images(stream, counts)
            reply = _reply(rows if access.shows_scores(request) else [*map(without_scores, rows)])
        meters.requests.labels(reply.status_code).inc()
        return reply

    @app.post(
        "/v1/scan",
        response_model=schema.Results,
        responses=schema.refusals(*schema.SCAN_REFUSALS),
        dependencies=secured,
        openapi_extra=schema.scan_request(limits),
    )
    async def scan(request: Request) -> Response:
        """Classify images and flag those that look attacked. One that fails gets an `error`."""
        return await scanned(request, trial=False)

    @app.post(
        "/v1/try",
        response_model=schema.Results,
        responses=schema.refusals(*schema.SCAN_REFUSALS, 429),
        dependencies=secured,
        openapi_extra=schema.scan_request(limits),
    )
    async def try_images(request: Request) -> Response:
        """Scan images as a trial. Trials are limited, are counted apart, and raise no drift."""
        return await scanned(request, trial=True)

    @app.get("/v1/traffic", responses=schema.refusals(401, 403), dependencies=secured)
    async def traffic(
        request: Request, response: Response, period: schema.Period = "hour"
    ) -> schema.Traffic:
        """Get the images and flags of the last hour, day or week, and any drift."""
        access.admit(request)
        response.headers["Cache-Control"] = "no-store"
        return history.report(period, breakdown=access.shows_scores(request))

    @app.get("/healthz")
    async def health(request: Request) -> schema.Health:
        """Check that the service is up. Drift is reported only to clients that may scan."""
        notice = schema.WITHHELD if access.refusal(request) else history.drift.notice
        return schema.Health(status="ok", drift=None if notice is None else str(notice))

    @app.get(
        "/metrics",
        response_class=PlainTextResponse,
        responses=schema.refusals(401, 403),
        dependencies=secured,
    )
    async def metrics(request: Request) -> Response:
        """Get the metrics, in Prometheus's text format."""
        access.admit(request)
        return Response(generate_latest(meters.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _reply(rows: list[Row]) -> JSONResponse:
    if all("error" in row for row in rows):
        return JSONResponse({"detail": "{file}: {error}".format(**rows[0]), "results": rows}, 422)
    return JSONResponse({"results": rows})
