"""Tests that reports are self-contained, and that their summaries match the API's metrics."""

from html.parser import HTMLParser

import numpy as np
import pytest

from app.core.formatting import format_percent
from tests.support.api import assert_problem, run_job, train_model, upload_dataset


class ReportParser(HTMLParser):
    """Collects the tags and attributes of a report response, and its text by section id."""

    def __init__(self, response):
        """Parse the HTML of `response`, which must have status 200."""
        super().__init__()
        assert response.status_code == 200, response.text
        self.tags, self.attributes, self.sections, self._section = [], [], {}, None
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        """Record `tag` and its `attributes`. A `section` tag also sets the current section id."""
        self.tags.append(tag)
        self.attributes += attributes
        if tag == "section":
            self._section = dict(attributes)["id"]

    def handle_data(self, text):
        """Append `text` to the text of the current section."""
        self.sections[self._section] = self.sections.get(self._section, "") + text


@pytest.mark.parametrize("resource_name", ["lasso", "tree", "multinomial", "imported", "comparison"])
def test_report_is_self_contained_and_escapes_names(client, resource_paths, special_names, resource_name):
    report = ReportParser(client.get(f"{getattr(resource_paths, resource_name)}/report"))
    assert "svg" in report.tags and not {"script", "img", "b", "i", "iframe"} & set(report.tags)
    assert all(
        value.startswith(("#", "data:")) for name, value in report.attributes if name in ("href", "src")
    )
    ids = [value for name, value in report.attributes if name == "id"]
    assert len(ids) == len(set(ids))
    text = "".join(report.sections.values())
    assert special_names.script in text and special_names.path in text and "None" not in text


def test_model_report_summaries_match_api_metrics(client, resource_paths, special_names):
    model, sections = (
        client.get(resource_paths.linear).json(),
        ReportParser(client.get(f"{resource_paths.linear}/report")).sections,
    )
    metrics = model["metrics"]
    assert "240 rows and 3 inputs" in sections["data"]
    assert f"off by {metrics['validation']['mae']:.4g} on average" in sections["errors"]
    assert f"{special_names.script} matters most" in sections["importance"]
    assert "Yes. The normal equations" in sections["convergence"]
    assert (
        f"No sign of it: its MSE is {metrics['train']['mse']:.4g} on the training rows" in sections["overfit"]
    )


def test_model_report_of_unconverged_overfit_model_states_nonconvergence_and_overfitting(client):
    random_values = np.random.default_rng(0).normal(size=(40, 21)).round(3)
    csv_text = "\n".join(
        [",".join(f"x{index}" for index in range(21)), *(",".join(map(str, row)) for row in random_values)]
    )
    model_spec = {"penalty": "none", "solver": {"kind": "batch_gd", "max_epochs": 5}}
    result = train_model(client, upload_dataset(client, csv_text), "x0", model=model_spec)
    sections = ReportParser(client.get(f"/models/{result['model_id']}/report")).sections
    assert "No: the solver stopped after 5 epochs" in sections["convergence"]
    assert "Yes: its MSE" in sections["overfit"]
    assert "explains none of the variance" in sections["errors"]
    assert "severe problem" in sections["diagnostics"]


def test_comparison_report_with_boosting_ranked_first_names_interpretable_alternative(client):
    a, b, c = np.random.default_rng(0).uniform(-2, 2, (3, 800))
    rows = np.column_stack([a, b, c, 3 * a + a * b * c + np.random.default_rng(1).normal(0, 0.1, 800)])
    dataset = upload_dataset(client, "\n".join(["a,b,c,y", *(",".join(map(str, row)) for row in rows)]))
    job = run_job(client, "compare", dataset=dataset["id"], target="y", validation={"folds": 2})
    result, sections = job["result"], ReportParser(client.get(f"/jobs/{job['id']}/report")).sections
    best_model, interpretable_model = (
        client.get(f"/models/{result[field]}").json()
        for field in ("best_model_id", "best_interpretable_model_id")
    )
    assert best_model["kind"] == "boosting" != interpretable_model["kind"]
    assert f"choose “{result['best_interpretable_label']}”" in sections["winner"]
    assert "more than noise" in sections["winner"]
    fraction = format_percent(best_model["statistics"]["additive_fraction"])
    assert f"additive model accounts for {fraction} of" in sections["importance"]
    assert "under early stopping, and kept round" in sections["convergence"]


def test_comparison_report_with_two_candidates_states_ranking(client, resource_paths, special_names):
    sections = ReportParser(client.get(f"{resource_paths.comparison}/report")).sections
    assert f"“{special_names.script}” wins" in sections["winner"]
    assert f"“{special_names.path}”, is more than one standard error behind" in sections["winner"]
    assert "Does the winner overfit?" in sections["overfit"]
    assert_problem(client.get(f"{resource_paths.curve}/report"), 404, "report_not_found", "`compare`")
