"""The audit's result, as users keep it."""

import copy
import html
import json
from pathlib import Path
from typing import Any, Self

from meetsafe.auditing.findings import Findings
from meetsafe.auditing.report.old_formats import upgraded
from meetsafe.auditing.runs import Run
from meetsafe.support.feedback import first_line
from meetsafe.support.storage import PathLike, write_output

KINDS = {".html": "HTML report", ".htm": "HTML report", ".json": "JSON report"}


def report_kind(path: PathLike) -> str:
    """Return the kind of report that a file's suffix asks for."""
    if (suffix := Path(path).suffix.lower()) not in KINDS:
        raise ValueError(f"{path}: a report's name must end in .html or .json")
    return KINDS[suffix]


class Report:
    """What `meetsafe.audit` returns. It prints as its verdict, and a notebook shows its page."""

    def __init__(
        self, summary: dict[str, Any], findings: Findings | None = None, run: Run | None = None
    ) -> None:
        self._summary, self._findings, self._run = summary, findings, run

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Open a JSON report that this release or an earlier one saved.

        Args:
            path: The `.json` file.

        Returns:
            The report, in the present format. Its page has no gallery and no charts of scores,
            since the file holds no images or scores.

        Raises:
            ValueError: The file cannot be read, is not an audit report, or is of a newer format.
        """
        try:
            summary = upgraded(json.loads(Path(path).read_bytes()))
        except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"{path}: not a JSON report from `meetsafe audit`") from error
        except (OSError, ValueError) as error:
            raise ValueError(f"{path}: {first_line(error)}") from error
        return cls(summary)

    @property
    def evasion(self) -> float:
        """The share of attacked images on which any attack within the budget evaded the guard."""
        return float(self._summary["evasion"]["worst_case"]["value"])

    @property
    def passed(self) -> bool | None:
        """Whether evasion was shown to be within `max_evasion`. With no such limit it is None."""
        gate = self._summary["gate"]
        return None if gate is None else bool(gate["result"] == "passed")

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles away from the notebook's.
        return (
            '<iframe title="MeetSafe audit" sandbox style="width: 100%; height: 720px; border: 0" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe>'
        )

    def __repr__(self) -> str:
        return "\n".join([self._summary["recommendation"], *self._summary["verdict"]])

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
        if self._run is not None:
            self._run.discard()
