"""The audit's result, as users keep it."""

import copy
import json
from pathlib import Path
from typing import Any

from meetsafe.auditing.findings import Findings
from meetsafe.support.storage import PathLike, write_atomically


def check_suffix(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in {".html", ".htm", ".json"}:
        raise ValueError(f"{path}: a report's name must end in .html or .json")
    return suffix


class Report:
    """What `meetsafe.audit` returns. Printing it gives the verdict."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._summary = findings, findings.summary()

    @property
    def evasion(self) -> float:
        """The share of attacked images on which any attack got a wrong label accepted."""
        return float(self._summary["evasion"]["worst_case"]["value"])

    def __repr__(self) -> str:
        return "\n".join(self._summary["verdict"])

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._summary)

    def to_json(self) -> str:
        return json.dumps(self._summary, indent=1, allow_nan=False)

    def to_html(self) -> str:
        """One self-contained page."""
        from meetsafe.auditing.report.page import render

        return render(self._findings, self._summary)

    def save(self, path: PathLike) -> None:
        """Write HTML or JSON, as the suffix says."""
        text = self.to_json() if check_suffix(path) == ".json" else self.to_html()
        write_atomically(path, text.encode(errors="backslashreplace"))
