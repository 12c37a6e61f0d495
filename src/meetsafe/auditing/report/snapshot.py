"""The audit's result, as users keep it."""

import copy
import json
from pathlib import Path
from typing import Any

from meetsafe.auditing.findings import Findings
from meetsafe.auditing.runs import Run
from meetsafe.support.storage import PathLike, write_output

KINDS = {".html": "HTML report", ".htm": "HTML report", ".json": "JSON report"}


def report_kind(path: PathLike) -> str:
    """The kind of report that a file's suffix asks for."""
    if (suffix := Path(path).suffix.lower()) not in KINDS:
        raise ValueError(f"{path}: a report's name must end in .html or .json")
    return KINDS[suffix]


class Report:
    """What `meetsafe.audit` returns. Printing it gives the verdict."""

    def __init__(self, findings: Findings, run: Run) -> None:
        self._findings, self._summary, self._run = findings, findings.summary(), run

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
        """Write HTML or JSON, as the suffix says, and then remove the audit's finished parts."""
        text = self.to_json() if (kind := report_kind(path)) == KINDS[".json"] else self.to_html()
        write_output(path, kind, text.encode(errors="backslashreplace"))
        self.discard_work()

    def discard_work(self) -> None:
        """Remove the finished parts that the audit kept in its `work_dir`."""
        self._run.discard()
