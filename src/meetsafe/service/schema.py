"""The requests and replies, as the OpenAPI schema describes them."""

from typing import Any, Final, Literal

from pydantic import BaseModel, Field

from meetsafe.service.intake import FIELD
from meetsafe.service.limits import Limits

SCORES_ONLY = "Absent if the service hides scores."
MOST_CLASSES = 20
WITHHELD: Final = "withheld"
Withheld = Literal["withheld"]
Stream = Literal["stills", "animations", "trials"]
Period = Literal["hour", "day", "week"]
REASONS = {
    400: "The body is malformed or cut off.",
    401: "The token is missing or wrong.",
    403: "The service has no token, and was not addressed as localhost.",
    408: "The body came too slowly.",
    413: "Too many bytes, images or pixels.",
    415: "The body is not multipart/form-data.",
    422: "No image could be checked.",
    429: "The hour's trials are used up; see Retry-After.",
    503: "The queue is full; see Retry-After.",
}
SCAN_REFUSALS = (400, 401, 403, 408, 413, 415, 422, 503)


class Judged(BaseModel):
    """The verdict on an image."""

    file: str = Field(description="The name that it was sent under.")
    label: int = Field(description="The class that the model predicts.")
    flagged: bool = Field(description="Whether the image looks attacked.")
    class_name: str | None = Field(None, description="The label's name, if the classes have names.")
    p_value: float | None = Field(
        None, description=f"The share of clean images that score as high. {SCORES_ONLY}"
    )
    score: float | None = Field(None, description=f"Higher is more suspicious. {SCORES_ONLY}")
    signal: str | None = Field(None, description=f"The signal that fired. {SCORES_ONLY}")
    sentinel_label: int | None = Field(
        None, description=f"The class that the sentinel prefers, if there is one. {SCORES_ONLY}"
    )
    sentinel_class_name: str | None = Field(None, description=f"That class's name. {SCORES_ONLY}")
    seen: float | None = Field(None, description="If it was cropped, the share that is left.")
    frames: int | None = Field(None, description="The number of frames or pages, if over 1.")
    frame: int | None = Field(None, description=f"The most suspicious one, from 0. {SCORES_ONLY}")
    frame_labels: list[int] | None = Field(None, description="Every label that a frame has.")


class Unchecked(BaseModel):
    """An image that could not be checked. Do not accept it."""

    file: str
    error: str


class Results(BaseModel):
    results: list[Judged | Unchecked] = Field(description="One for each image, in the order sent.")


class Refusal(BaseModel):
    detail: str


class Health(BaseModel):
    status: str
    drift: str | None = Field(
        description='The current drift notice, null if there is none, or "withheld" from a client '
        "that may not scan."
    )


class Counts(BaseModel):
    """The images of some stretch of time."""

    images: int = Field(description="How many were checked.")
    covered: int = Field(description="Those with a harmless label; all, if no class is harmless.")
    flagged: int
    errors: int = Field(description="How many more could not be checked.")


class Step(Counts):
    """One step of the timeline."""

    start: float = Field(description="In seconds since 1970, like all times.")
    drift: bool = Field(description="Whether any of these images came during drift.")


class SignalCount(BaseModel):
    signal: str
    flagged: int


class ClassCount(BaseModel):
    label: int
    class_name: str | None
    images: int
    flagged: int


class Breakdown(BaseModel):
    """The traffic by signal and by class, with the most flags first."""

    signals: list[SignalCount]
    classes: list[ClassCount] = Field(description=f"At most {MOST_CLASSES} of them.")
    more_classes: int = Field(description="How many other classes had images.")
    harmless: list[int] = Field(description="If there are any, only these labels can be flagged.")


class DriftNotice(BaseModel):
    """`flagged` of the last `window` covered images were flagged, which is far too many."""

    flagged: int
    window: int
    signal: str = Field(description="The signal behind most of the flags.")
    began: float


class Traffic(BaseModel):
    """What this process has judged in the period. It is kept in memory only."""

    started: float = Field(description="When the service started.")
    last_image: float | None = Field(description="When the latest image came, trials aside.")
    alarm_rate: float = Field(description="The promised share of flags among clean covered images.")
    harmless_only: bool = Field(description="Whether only harmless labels are covered.")
    drift: DriftNotice | None
    drift_ended: float | None = Field(description="When drift last ended.")
    total: Counts = Field(description="Still images. The timeline and breakdown divide these.")
    animations: Counts = Field(description="Files with several frames, which raise no drift.")
    trials: Counts = Field(description="Images sent to /v1/try, which no other figure includes.")
    step_seconds: int
    timeline: list[Step] = Field(description="Oldest first. The last step is still in progress.")
    breakdown: Breakdown | Withheld = Field(description="Withheld if the service hides scores.")
    max_body: int = Field(description="The most bytes in a request.")


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {"application/json": {"schema": Refusal.model_json_schema()}}
    return {code: {"content": content, "description": REASONS[code]} for code in sorted(statuses)}


def scan_request(limits: Limits) -> dict[str, Any]:
    file = {"type": "string", "format": "binary"}
    files = {"type": "array", "items": file, "minItems": 1, "maxItems": limits.images}
    form = {"type": "object", "properties": {FIELD: files}, "required": [FIELD]}
    text = (
        f"Send multipart/form-data, with each image as a file in the field `{FIELD}`. The limits "
        f"are {limits.images:,} images, {limits.body:,} bytes, and {limits.pixels:,} pixels an "
        "image."
    )
    content = {"multipart/form-data": {"schema": form}}
    return {"requestBody": {"required": True, "description": text, "content": content}}
