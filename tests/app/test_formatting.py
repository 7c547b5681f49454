"""Tests that displayed numbers have enough digits to differ, and no more."""

import pytest

from app.core.formatting import format_cells, format_numbers, format_percent, format_percents


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1 / 3, 2 / 3, None], ["0.3333", "0.6667", "–"]),
        ([0.693147, 0.693102], ["0.69315", "0.6931"]),
        ([0.1 + 0.2, 0.3], ["0.3", "0.3"]),
        ([25_000.2, 25_000.4], ["25,000.2", "25,000.4"]),
        ([0.999962], ["0.99996"]),
    ],
)
def test_format_numbers_with_nearly_equal_values_increases_precision(values, expected):
    assert format_numbers(values) == expected


def test_format_cells_with_nearly_equal_values_increases_precision():
    assert format_cells([40.7128, 40.7131, 2024]) == ["40.7128", "40.7131", "2024"]


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [
        (0, "0%"),
        (1, "100%"),
        (0.5, "50%"),
        (0.1234, "12.3%"),
        (0.00042, "0.042%"),
        (0.99987, "99.987%"),
        (1e-9, "<0.0001%"),
    ],
)
def test_format_percent_at_extremes_retains_two_significant_digits(fraction, expected):
    assert format_percent(fraction) == expected


def test_format_percents_with_nearly_equal_values_increases_precision():
    assert format_percents([0.9502, 0.9498]) == ["95.02%", "94.98%"]
