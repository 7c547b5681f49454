"""docs/codes.md lists exactly the codes that the source can produce."""

import re

import pytest

from engine.core.errors import DataUnavailableError, EngineError
from tests.support.code_scanner import scan_codes
from tests.support.server import ROOT

# Maps a field of the class that defines a code to the code's section. All other codes are under "Errors".
SECTION_BY_FIELD = {
    "column": "Prediction rows",
    "line": "Dataset notes",
    "severity": "Training diagnostics",
}
ENGINE_STATUSES = {EngineError.__name__: 422, DataUnavailableError.__name__: 503}


@pytest.fixture(scope="module")
def code_uses():
    """Return a `CodeUse` for each error, diagnostic or other message code in the source files."""
    return scan_codes(ROOT)


def get_section_heading(code_use):
    """Return the heading of the section of docs/codes.md that must document `code_use`."""
    return next(
        (section for field, section in SECTION_BY_FIELD.items() if field in code_use.fields), "Errors"
    )


def read_code_table(section):
    """Return the cells of each table row under the level-2 heading `section`, keyed by the row's code."""
    text = (ROOT / "docs/codes.md").read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*) \|$", text, re.MULTILINE)
    assert len(dict(rows)) == len(rows) > 0, f"{section} is empty or lists a code twice"
    return {code: cells.split(" | ") for code, cells in rows}


@pytest.mark.parametrize("section", ["Errors", *SECTION_BY_FIELD.values()])
def test_each_code_reference_section_matches_source_codes(code_uses, section):
    source_codes = {code_use.code for code_use in code_uses if get_section_heading(code_use) == section}
    documented_codes = read_code_table(section).keys()
    assert source_codes - documented_codes == set(), f"Add these to {section} in docs/codes.md"
    assert documented_codes - source_codes == set(), f"Remove these from {section} in docs/codes.md"


def test_code_reference_error_statuses_match_source(code_uses):
    source_code_statuses = {
        (code_use.code, status)
        for code_use in code_uses
        # The clients' errors are never sent over HTTP.
        if (status := code_use.status or ENGINE_STATUSES.get(code_use.class_name))
        and not code_use.module.startswith(("app.cli.", "fitwell_client."))
    }
    documented_code_statuses = {
        (code, int(status))
        for code, cells in read_code_table("Errors").items()
        for status in re.findall(r"\b\d{3}\b", cells[0])
    }
    command_codes = {code for code, cells in read_code_table("Errors").items() if cells[0] == "command"}
    assert {
        code_and_status for code_and_status in source_code_statuses if code_and_status[0] not in command_codes
    } == documented_code_statuses
