"""The requests and replies, as the OpenAPI page shows them."""

from typing import Any

from pydantic import BaseModel, Field

from meetsafe.service.intake import FIELD
from meetsafe.service.limits import Limits

SCORES_ONLY = "Absent if the service hides scores."
REASONS = {
    400: "The body is malformed or cut off.",
    401: "The token is missing or wrong.",
    403: "The service has no token, and was not addressed as localhost.",
    408: "The body came too slowly.",
    413: "Too many bytes, images or pixels.",
    415: "The body is not multipart/form-data.",
    422: "No image could be checked.",
    503: "The queue is full; see Retry-After.",
}


class Judged(BaseModel):
    file: str
    label: int
    flagged: bool
    class_name: str | None = Field(None, description="If the model has names.")
    p_value: float | None = Field(None, description=SCORES_ONLY)
    score: float | None = Field(None, description=SCORES_ONLY)
    signal: str | None = Field(None, description=f"The signal that fired. {SCORES_ONLY}")


class Unchecked(BaseModel):
    file: str
    error: str


class Results(BaseModel):
    results: list[Judged | Unchecked] = Field(description="One for each image, in the order sent.")


class Refusal(BaseModel):
    detail: str


class Health(BaseModel):
    status: str
    drift: str | None = Field(None, description="Set while far more is flagged than promised.")


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {"application/json": {"schema": Refusal.model_json_schema()}}
    return {
        code: {"content": content, "description": REASONS[code]} for code in statuses or REASONS
    }


def scan_request(limits: Limits) -> dict[str, Any]:
    file = {"type": "string", "format": "binary"}
    files = {"type": "array", "items": file, "minItems": 1, "maxItems": limits.images}
    form = {"type": "object", "properties": {FIELD: files}, "required": [FIELD]}
    text = f"At most {limits.body:,} bytes, and {limits.pixels:,} pixels an image."
    content = {"multipart/form-data": {"schema": form}}
    return {"requestBody": {"required": True, "description": text, "content": content}}
