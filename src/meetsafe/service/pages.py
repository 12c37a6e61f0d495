"""The routes that browsers open: the page, its files, and the API's description."""

import json
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from jinja2 import Environment

FOLDER = Path(__file__).with_name("page")
# The system's own table of types may be wrong, and browsers then refuse the file.
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}
FILES = {path.name: path for path in FOLDER.iterdir() if path.suffix in MEDIA_TYPES}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src blob: data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    # After an upgrade, a browser must not mix old files with new ones.
    "Cache-Control": "no-cache",
}
DOCS = Environment(autoescape=True).from_string((FOLDER / "docs.html").read_text("utf-8"))

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> Response:
    return FileResponse(FOLDER / "index.html", headers=HEADERS)


@router.get("/page/{name}")
async def page_file(name: str) -> Response:
    if (path := FILES.get(name)) is None:
        raise HTTPException(404)
    return FileResponse(path, headers=HEADERS, media_type=MEDIA_TYPES[path.suffix])


@router.get("/docs")
async def docs(request: Request) -> Response:
    text = DOCS.render(api=request.app.openapi(), url=request.base_url, type_name=_type_name)
    return HTMLResponse(text, headers=HEADERS)


def _type_name(schema: dict[str, Any]) -> str:
    """Put a JSON schema's type in words."""
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    if "anyOf" in schema:
        return " or ".join(map(_type_name, schema["anyOf"]))
    if "items" in schema:
        return f"list of {_type_name(schema['items'])}"
    if "const" in schema or "enum" in schema:
        return " or ".join(map(json.dumps, schema.get("enum") or [schema["const"]]))
    return str(schema.get("type", "any"))
