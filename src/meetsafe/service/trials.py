"""The allowance of images that may be tried without counting as traffic.

Any client can call its images a trial. Without a limit, an attacker could search for an image that
passes, and never raise a drift notice.
"""

import math
from collections import deque
from time import monotonic

from fastapi import HTTPException

HOUR = 3600


class Trials:
    """Allows `most` images in any hour, among all clients. Only the event loop may use it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._expiries: deque[float] = deque()

    def take(self, images: int) -> None:
        """Use up some of the allowance, or refuse all the images with a 429."""
        now = monotonic()
        while self._expiries and self._expiries[0] <= now:
            self._expiries.popleft()
        if (excess := len(self._expiries) + images - self._most) > 0:
            reason = f"past the limit of {self._most:,} trial images an hour"
            if images > self._most:
                raise HTTPException(429, reason)
            wait = math.ceil(self._expiries[excess - 1] - now)
            raise HTTPException(429, reason, {"Retry-After": str(wait)})
        self._expiries.extend([now + HOUR] * images)
