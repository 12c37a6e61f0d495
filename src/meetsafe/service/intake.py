"""Reading a request's images, within limits that are checked before anything is decoded."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fastapi import HTTPException, Request
from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from meetsafe.data.opening import MAX_FRAMES, claimed_size
from meetsafe.service.limits import Limits
from meetsafe.support.feedback import first_line

FIELD = "image"
RETRY_SECONDS = 1
# The bodies held in memory at once may add up to this many times the limit for one.
FULL_BODIES = 16
BODY_SECONDS = 60
# The image headers in a longer body are read in a thread, so that other requests can go on.
QUICK_BYTES = 200_000


class File(NamedTuple):
    """An uploaded image. `pixels` is the number that its header states."""

    name: str
    content: bytes
    pixels: float
    frames: int = 1


def _busy() -> HTTPException:
    return HTTPException(503, "the queue is full; try again", {"Retry-After": str(RETRY_SECONDS)})


class Intake:
    """Admits requests while there is room. Only the event loop may use it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        # The bytes that each open request has sent.
        self.open: dict[int, int] = {}

    @contextmanager
    def admitted(self, request: Request) -> Iterator[None]:
        if len(self.open) >= self.limits.queue:
            raise _busy()
        self.open[id(request)] = 0
        try:
            yield
        finally:
            del self.open[id(request)]

    async def files(self, request: Request) -> list[File]:
        """The images of an admitted request."""
        try:
            kind, options = parse_options_header(request.headers.get("content-type"))
            if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
                raise HTTPException(415, f"send multipart/form-data, with the field {FIELD!r}")
            body = await self._body(request)
            # The parser would silently drop an unfinished file.
            closing = b"--" + options[b"boundary"] + b"--"
            if b"\r\n" + closing not in body and not body.startswith(closing):
                raise HTTPException(400, "the body is cut off: it has no closing boundary")
            uploads = await self._parsed(request, body)
        except (MultiPartException, ValueError, LookupError) as error:
            if "Too many files" in str(error):
                reason = f"past the limit of {self.limits.images} images a request"
                raise HTTPException(413, reason) from None
            raise HTTPException(400, f"the body is malformed: {first_line(error)}") from None
        if len(body) < QUICK_BYTES:
            return self._measured(uploads)
        return await asyncio.to_thread(self._measured, uploads)

    async def _body(self, request: Request) -> bytes:
        too_long = f"the body is past the limit of {self.limits.body:,} bytes"
        if int(request.headers.get("content-length", 0)) > self.limits.body:
            raise HTTPException(413, too_long)
        chunks = []
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    self.open[id(request)] += len(chunk)
                    if self.open[id(request)] > self.limits.body:
                        raise HTTPException(413, too_long)
                    if sum(self.open.values()) > FULL_BODIES * self.limits.body:
                        raise _busy()
                    chunks.append(chunk)
        except ClientDisconnect:
            raise HTTPException(400, "the body is cut off") from None
        except TimeoutError:
            raise HTTPException(408, f"the body took more than {BODY_SECONDS} seconds") from None
        return b"".join(chunks)

    async def _parsed(self, request: Request, body: bytes) -> list[tuple[str, bytes]]:
        async def stream() -> AsyncGenerator[bytes, None]:
            yield body

        most = self.limits.images
        form = await MultiPartParser(
            request.headers, stream(), max_files=most, max_fields=most
        ).parse()
        try:
            uploads = [item for _, item in form.multi_items() if isinstance(item, UploadFile)]
            # A file in another field would go unchecked.
            if not uploads or uploads != form.getlist(FIELD):
                raise HTTPException(422, f"send each image as a file, in the field {FIELD!r}")
            # An odd charset can leave a name with characters that JSON cannot carry.
            names = [
                (upload.filename or "").encode(errors="replace").decode() for upload in uploads
            ]
            return [(name, await each.read()) for name, each in zip(names, uploads, strict=True)]
        finally:
            await form.close()

    def _measured(self, uploads: list[tuple[str, bytes]]) -> list[File]:
        files = [File(name, content, *claimed_size(content)) for name, content in uploads]
        limits = self.limits
        for file in files:
            if file.pixels > limits.pixels:
                raise HTTPException(413, f"{file.name}: past the limit of {limits.pixels:,} pixels")
        # A file past the limit of frames is not decoded, and gets an error row.
        decoded = [file for file in files if file.frames <= MAX_FRAMES]
        if sum(file.frames for file in decoded) > (most := limits.images + MAX_FRAMES):
            raise HTTPException(413, f"past the limit of {most} frames a request")
        if sum(file.pixels * file.frames for file in decoded) > limits.total_pixels:
            raise HTTPException(413, f"past the limit of {limits.total_pixels:,} pixels a request")
        return files
