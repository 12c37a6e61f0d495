"""Bringing the JSON reports of earlier releases to the present format."""

import re
from typing import Any

from meetsafe.auditing.findings import FORMAT_VERSION, concluded
from meetsafe.auditing.masking import ENOUGH_SURVIVORS
from meetsafe.auditing.trials import INFORMED, KEY_UNKNOWN, KEYLESS, UNAWARE
from meetsafe.ops.rates import rate_of


def upgraded(report: dict[str, Any]) -> dict[str, Any]:
    """Return the report in the present format, with every figure and sentence that it had."""
    if "evasion" not in report:
        raise ValueError("not a JSON report from `meetsafe audit`")
    if (version := report["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"format version {version} is newer than this release reads ({FORMAT_VERSION}); "
            "upgrade meetsafe"
        )
    return _from_format_1(report) if version == 1 else report


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    attacked, alone, unknown = (
        old["evasion"]["worst_case"]["total"],
        old["sentinel_alone"],
        rate_of(0, 0),
    )
    added: dict[str, Any] = {
        "inputs": {},
        "date": None,
        "sample": {
            "available": old["clean"]["false_alarms"]["total"],
            "planned": attacked,
            "attacked": attacked,
            "own_copy": 0,
            "stopped_by": "count",
            "skipped": [],
        },
        "by_class": [],
        "confusions": [],
        "alarm_rates": [],
        "attacks_beyond_budget": [],
        "transfer_tried": False,
    }
    changed = {
        "guard": old["guard"] | {"gradients": True, "harmless": []},
        "clean": old["clean"] | {"no_right_answer": unknown, "passes_unattacked": None},
        "sentinel_alone": alone
        and alone | {"no_right_answer": unknown, "guard_evasion": old["evasion"]["worst_case"]},
        "attacks": [row | {"attacker": _attacker(row), "decides": True} for row in old["attacks"]],
        "checks": [check | {"passed": _passed(check)} for check in old["checks"]],
    }
    return concluded(added | old | changed, old["release"], None) | {
        "format_version": FORMAT_VERSION
    }


def _attacker(row: dict[str, Any]) -> str:
    return KEYLESS if row["name"] == KEY_UNKNOWN else INFORMED if row["knows_guard"] else UNAWARE


def _passed(check: dict[str, Any]) -> bool | None:
    """Format 1 called a check passed when too few images had held for it to test anything."""
    held = re.search(r"of the (\d+) images that held|no image held", check["detail"])
    return None if held and int(held[1] or 0) < ENOUGH_SURVIVORS else check["passed"]
