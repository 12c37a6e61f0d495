"""A comparison's result, as users keep it."""

import copy
import csv
import html
import io
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meetsafe.auditing.runs import Run
from meetsafe.comparing.text import as_text, flat_rows
from meetsafe.support.escaping import csv_cell
from meetsafe.support.storage import PathLike, write_output

if TYPE_CHECKING:
    import pandas

FORMS = {".html": "HTML", ".htm": "HTML", ".json": "JSON", ".csv": "CSV"}


def comparison_kind(path: PathLike) -> str:
    """Return the kind of output that a file's suffix asks for."""
    if (suffix := Path(path).suffix.lower()) not in FORMS:
        raise ValueError(f"{path}: a comparison's name must end in .html, .json or .csv")
    return f"{FORMS[suffix]} comparison"


class Comparison:
    """What `meetsafe.compare` returns. Printing it gives the ranked table."""

    def __init__(self, summary: dict[str, Any], run: Run) -> None:
        self._summary, self._run = summary, run

    @property
    def failures(self) -> dict[str, str]:
        """The error of each detector that failed, by its name."""
        return dict(self._summary["failures"])

    def __repr__(self) -> str:
        return as_text(self._summary)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        page = html.escape(self.to_html())
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:640px;border:0"></iframe>'

    def rows(self) -> list[dict[str, Any]]:
        """Give the table as plain values.

        Returns:
            A flat dictionary for each detector, with the best first and those that failed last.
        """
        return flat_rows(self._summary)

    def to_pandas(self) -> "pandas.DataFrame":
        """Give the table as a DataFrame.

        Returns:
            The values of `rows`, indexed by the detector's name.

        Raises:
            ImportError: pandas is not installed.
        """
        import pandas

        return pandas.DataFrame(self.rows()).set_index("detector")

    def to_dict(self) -> dict[str, Any]:
        """Give the whole result as plain values.

        Returns:
            A new dictionary with the keys of the JSON file.
        """
        return copy.deepcopy(self._summary)

    def to_json(self) -> str:
        """Give the whole result as JSON.

        Returns:
            The text that `save` writes to a `.json` file.
        """
        return json.dumps(self._summary, indent=1, allow_nan=False)

    def to_csv(self) -> str:
        """Give the table as CSV.

        Returns:
            The values of `rows`, as `save` writes them to a `.csv` file.
        """
        rows, text = self.rows(), io.StringIO()
        lines = [list(map(csv_cell, line)) for line in (rows[0], *map(dict.values, rows))]
        csv.writer(text, lineterminator="\n").writerows(lines)
        return text.getvalue()

    def to_html(self) -> str:
        """Give the report as a web page.

        Returns:
            One HTML page that loads nothing else, and shows none of the images.
        """
        from meetsafe.comparing.page import render

        return render(self._summary)

    def save(self, path: PathLike) -> None:
        """Write the result. The finished parts in `work_dir` stay, until `discard_work`.

        Args:
            path: The file to write. Its suffix, `.html`, `.json` or `.csv`, chooses the format.

        Raises:
            ValueError: The suffix is another one, the file cannot be written, or the path holds
                something other than an earlier comparison.
        """
        kind = comparison_kind(path)
        write = {"HTML": self.to_html, "JSON": self.to_json, "CSV": self.to_csv}[kind.split()[0]]
        write_output(path, kind, write().encode(errors="backslashreplace"))

    def discard_work(self) -> None:
        """Remove this comparison's finished parts from `work_dir`."""
        self._run.discard()
