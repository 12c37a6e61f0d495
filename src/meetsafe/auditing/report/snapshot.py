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
    """Return the kind of report that a file's suffix asks for."""
    if (suffix := Path(path).suffix.lower()) not in KINDS:
        raise ValueError(f"{path}: a report's name must end in .html or .json")
    return KINDS[suffix]


class Report:
    """What `meetsafe.audit` returns. Printing it gives the verdict."""

    def __init__(self, findings: Findings, run: Run) -> None:
        self._findings, self._summary, self._run = findings, findings.summary(), run

    @property
    def evasion(self) -> float:
        """The share of attacked images on which any attack within the budget evaded the guard."""
        return float(self._summary["evasion"]["worst_case"]["value"])

    def __repr__(self) -> str:
        return "\n".join(self._summary["verdict"])

    def to_dict(self) -> dict[str, Any]:
        """Give the report as plain values.

        Returns:
            A new dictionary with the keys of the JSON report.
        """
        return copy.deepcopy(self._summary)

    def to_json(self) -> str:
        """Give the report as JSON.

        Returns:
            The text that `save` writes to a `.json` file.
        """
        return json.dumps(self._summary, indent=1, allow_nan=False)

    def to_html(self) -> str:
        """Give the report as a web page.

        Returns:
            One HTML page that loads nothing else. It shows up to six of the audited images.
        """
        from meetsafe.auditing.report.page import render

        return render(self._findings, self._summary)

    def save(self, path: PathLike) -> None:
        """Write the report, and then remove the finished parts from the audit's `work_dir`.

        Args:
            path: The file to write. Its suffix, `.html` or `.json`, chooses the format.

        Raises:
            ValueError: The suffix is another one, the file cannot be written, or the path holds
                something other than an earlier report.
        """
        text = self.to_json() if (kind := report_kind(path)) == KINDS[".json"] else self.to_html()
        write_output(path, kind, text.encode(errors="backslashreplace"))
        self.discard_work()

    def discard_work(self) -> None:
        """Remove the finished parts from the audit's `work_dir`, without saving the report."""
        self._run.discard()
