"""Filtering, counting and formatting of per-row warnings and errors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from app.core.errors import ServiceError
from engine.core.arrays import Mask
from engine.features.input_checks import RowIssue


def _format_issue_detail(issue: RowIssue, row_index: int) -> str:
    """Return `issue`'s message, prefixed with the cell at `row_index` if the issue has cells."""
    return issue.detail if issue.cells is None else f"{_format_cell(issue.cells[row_index])} {issue.detail}"


def _format_cell(cell: object) -> str:
    """Format a JSON `cell` for an error message, truncating a string to 60 characters.

    A list or dict becomes "A list" or "An object".
    """
    if isinstance(cell, list | dict):
        return "A list" if isinstance(cell, list) else "An object"
    return repr(cell[:60]) if isinstance(cell, str) else str(cell).lower()


def exclude_rows(row_issues: Sequence[RowIssue], row_mask: Mask) -> list[RowIssue]:
    """Return copies of `row_issues` without the rows where `row_mask` is True, omitting empty issues."""
    filtered_issues = (
        replace(issue, row_indices=issue.row_indices[~row_mask[issue.row_indices]]) for issue in row_issues
    )
    return [issue for issue in filtered_issues if len(issue.row_indices)]


def count_by_code(row_issues: Sequence[RowIssue]) -> Counter[str]:
    """Return the number of affected rows for each warning or error code in `row_issues`."""
    counts: Counter[str] = Counter()
    for issue in row_issues:
        counts[issue.code] += len(issue.row_indices)
    return counts


def get_first_issues(row_issues: Sequence[RowIssue], max_count: int) -> list[tuple[int, RowIssue]]:
    """Return the first `max_count` (row index, issue) pairs of `row_issues`, in row order."""
    row_issue_pairs = [
        (row_index, issue) for issue in row_issues for row_index in issue.row_indices[:max_count].tolist()
    ]
    return sorted(row_issue_pairs, key=lambda pair: pair[0])[:max_count]


def serialize_issues(
    row_issues: Sequence[RowIssue], max_count: int, *, with_detail: bool = False
) -> list[dict[str, Any]]:
    """Return the first `max_count` of `row_issues` in row order, as `RowWarning` dicts.

    `with_detail` adds each message, as in `RowError`.
    """
    return [
        {"row": row_index, "column": issue.column, "code": issue.code}
        | ({"detail": _format_issue_detail(issue, row_index)} if with_detail else {})
        for row_index, issue in get_first_issues(row_issues, max_count)
    ]


def format_issues_by_row(row_issues: Sequence[RowIssue], row_count: int) -> list[str | None]:
    """Return each row's `row_issues` as one string, such as "imputed: temp; unseen_category: weather".

    The list has `row_count` entries, with None for a row that has no issue.
    """
    texts: list[str | None] = [None] * row_count
    for issue in row_issues:
        text = f"{issue.code}: {issue.column}" if issue.column else issue.code
        for row_index in issue.row_indices.tolist():
            texts[row_index] = f"{texts[row_index]}; {text}" if texts[row_index] else text
    return texts


def build_row_error(row_issues: Sequence[RowIssue], first_row: int) -> ServiceError:
    """Return a 422 error for the earliest row in `row_issues`, with the count of the remaining errors.

    `first_row` is the index in the dataset of the chunk's first row, and is added to the reported index.
    """
    [(row_index, issue)] = get_first_issues(row_issues, 1)
    location = f"Row {first_row + row_index}" + (f", column {issue.column!r}" if issue.column else "")
    remaining_error_count = count_by_code(row_issues).total() - 1
    remaining_errors_text = f" Other errors: {remaining_error_count:,}." if remaining_error_count else ""
    hint = "Use `on_error=null` to get predictions for the valid rows."
    return ServiceError(
        422, issue.code, f"{location}: {_format_issue_detail(issue, row_index)}{remaining_errors_text} {hint}"
    )
