"""Tests that the manual's examples run, and that its links and settings table are correct."""

import json
import re

import pytest

from app.core.settings import Settings
from tests.support.manual import extract_code_blocks, run_examples
from tests.support.server import ROOT

PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.slow
def test_tutorial_examples_run_without_failure(start_server, tmp_path):
    server = start_server(data_dir=tmp_path / "fitwell-data")
    outputs = run_examples("docs/tutorial.md", server.port, tmp_path)
    assert len(outputs) > 5
    assert not [text for text in outputs if '"status":"failed"' in text]


def test_documented_settings_equal_settings_fields():
    documented_settings = set(
        re.findall(r"^\| `(FITWELL_\w+)`", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    )
    assert documented_settings == {f"FITWELL_{name.upper()}" for name in Settings.model_fields}


@pytest.mark.parametrize("page", PAGES)
def test_manual_page_has_valid_links_and_json_blocks(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", (ROOT / page).read_text()):
        assert ((ROOT / page).parent / target).exists(), target
    for block in extract_code_blocks(page, "json"):
        json.loads(block)


def test_readme_links_to_every_manual_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if page.startswith("docs/") and f"({page})" not in readme] == []
