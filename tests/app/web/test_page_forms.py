"""The pages' forms, explanations and links, behind a TLS proxy with a path prefix."""

import io
import json
import math
import re

import numpy as np
import onnx
import openpyxl
import polars as pl
import pytest
from playwright.sync_api import expect

from app.models.schemas import ModelInput
from app.web.prediction_form import _format_default_value
from fitwell_client.datasets import derive_dataset_name
from tests.support.api import make_unique_name, run_job, train_model, upload_dataset
from tests.support.browser import MOBILE_VIEWPORT, click_and_load, click_button, download_file, open_page


@pytest.fixture(scope="module")
def client(proxied_site):
    """Return the API client of the proxied server."""
    return proxied_site.client


@pytest.fixture
def page(browser, proxied_site):
    """Yield a signed-in browser page whose `goto` takes a path relative to the proxied site's URL.

    Charts are not loaded, and console errors for 4xx responses are ignored.
    """
    options = {"has_charts": False, "ignore_https_errors": True}
    with open_page(browser, proxied_site.url, proxied_site.key, "status of 4", **options) as page:
        go_to_url = page.goto
        page.goto = lambda path: go_to_url(proxied_site.url + path)
        yield page


@pytest.fixture(scope="module")
def rentals_id(client):
    """Upload the bike rentals table, and return its dataset id."""
    return upload_dataset(client, name=make_unique_name("rentals"))["id"]


def read_request_body(form):
    """Return the parsed JSON body of the curl command that `form` displays."""
    quoted_body = re.search(r"-d '(.*)'$", form.locator(".curl code").text_content())[1]
    return json.loads(quoted_body.replace("'\\''", "'"))


def fetch_form_prediction(page, client, model_path):
    """Wait for the prediction on `page`, then return the API's JSON response to the same request.

    `model_path` is the model's API path. The request includes `explain=true`.
    """
    expect(page.locator("#waterfall")).to_be_visible()
    body = read_request_body(page.locator("#predict"))
    return client.post(f"{model_path}/predict?explain=true", json=body).json()


def read_explanation_table(page):
    """Return (baseline, contributions by name, score) from the explanation table on `page`.

    Assert that the baseline plus the contributions equals the score.
    """
    rows = page.locator("#waterfall tr:has(.bar)").evaluate_all(
        "rows => rows.map(row => [row.cells[0].textContent, row.cells[2].textContent])"
    )
    (_, baseline), *contributions, (_, score) = [(name, float(text.replace(",", ""))) for name, text in rows]
    tolerance = 1e-3 * (
        abs(baseline) + sum(abs(value) for _, value in contributions)
    )  # four digits are displayed
    assert baseline + sum(value for _, value in contributions) == pytest.approx(score, abs=tolerance)
    return baseline, dict(contributions), score


def test_prediction_form_after_edit_error_or_back_navigation_shows_no_stale_result(page, client, rentals_id):
    model_path = f"/models/{train_model(client, rentals_id, 'count')['model_id']}"
    page.goto(model_path)
    (typical_prediction,) = fetch_form_prediction(page, client, model_path)["predictions"]
    page.get_by_role("spinbutton", name="temp").fill("28")
    expect(page.locator("output")).to_have_text("–")
    expect(page.locator("#waterfall")).to_be_hidden()

    page.get_by_role("link", name="Jobs").click()
    page.wait_for_url("**/jobs")
    page.go_back()
    expect(page.get_by_role("spinbutton", name="temp")).to_have_value("28")
    (prediction,) = fetch_form_prediction(page, client, model_path)["predictions"]
    assert prediction > typical_prediction + 10
    expect(page.locator("output")).to_have_text(f"{prediction:.4g}")

    page.get_by_role("textbox", name="datetime").fill("never")
    click_button(page, "Predict")
    alert = page.locator("#predict [role=alert]")
    expect(alert.locator("code")).to_have_text("on_error=null")
    assert "`" not in alert.text_content()
    expect(page.locator("output")).to_have_text("–")
    click_button(page, "Use typical values")
    expect(page.locator("output")).to_have_text(f"{typical_prediction:.4g}")


@pytest.mark.parametrize(
    ("typical_value", "minimum", "maximum", "levels", "expected_text"),
    [
        (0.4, 0, 1, [], "0.4"),
        (2.3125, 1, 5, [], "2.3125"),
        (47.6062095, 47.5, 47.7, [], "47.6062"),
        (2019.5, 2019, 2020, [], "2019.5"),
        (1234567.891, 0, 9e6, [], "1234568"),
        (1000.125, 0, 5000, ["1000.125", "2000"], "1000.125"),
        (0.0, -1, 1, [], "0"),
    ],
)
def test_format_default_value_for_number_preserves_significant_digits(
    typical_value, minimum, maximum, levels, expected_text
):
    fields = {"typical": typical_value, "minimum": minimum, "maximum": maximum, "levels": levels}
    model_input = ModelInput(name="x", type="number", nullable=True, **fields)
    assert _format_default_value(model_input, typical_value) == expected_text


def test_waterfall_chart_with_log_target_shows_scale_and_marks_interacting_inputs(page, client, rentals_id):
    spec = {"features": ["temp", "wind", "weather"], "interactions": [["temp", "wind"]]}
    model_path = (
        f"/models/{train_model(client, rentals_id, 'count', target_transform='log', **spec)['model_id']}"
    )
    page.goto(model_path)
    inputs = client.get(model_path).json()["inputs"]
    typical_temp = next(model_input["typical"] for model_input in inputs if model_input["name"] == "temp")
    assert float(page.get_by_label("temp", exact=True).input_value()) == pytest.approx(typical_temp, rel=1e-4)
    page.get_by_role("spinbutton", name="temp").fill("28")
    click_button(page, "Predict")
    response = fetch_form_prediction(page, client, model_path)
    (explanation,), (baseline, contributions, _) = response["explanations"], read_explanation_table(page)
    assert baseline == pytest.approx(explanation["baseline"], rel=1e-3)
    assert contributions["temp †"] == pytest.approx(explanation["contributions"]["temp"], rel=1e-3)
    assert contributions.keys() == {"temp †", "wind †", "weather"}
    expect(page.locator("#waterfall caption")).to_have_text("Scale: log(count)")
    expect(page.locator("#waterfall tr").last).to_have_text(f"Prediction{response['predictions'][0]:.4g}")
    expect(page.locator("#explanation-note")).to_contain_text("temp × wind")


@pytest.mark.parametrize("model_kind", ["classifier", "multinomial"])
def test_waterfall_of_classifier_ends_at_log_odds_of_named_class(page, client, proxied_paths, model_kind):
    model_path = getattr(proxied_paths, model_kind)
    page.goto(model_path)
    response = fetch_form_prediction(page, client, model_path)
    caption = page.locator("#waterfall caption").text_content()
    probabilities = dict(zip(response["classes"], response["probabilities"][0], strict=True))
    named_probabilities = [probabilities[label] for label in re.findall("“(.*?)”", caption)]
    if model_kind == "multinomial":
        assert named_probabilities == sorted(probabilities.values(), reverse=True)[:2]
    else:
        named_probabilities.append(1 - named_probabilities[0])
    assert caption.startswith("Scale: log-odds of")
    expected_score = math.log(named_probabilities[0] / named_probabilities[1])
    assert read_explanation_table(page)[2] == pytest.approx(expected_score, rel=1e-3)


def test_waterfall_of_tree_model_lists_decision_path(page, client, proxied_paths, special_names):
    page.goto(proxied_paths.tree)
    response = fetch_form_prediction(page, client, proxied_paths.tree)
    assert read_explanation_table(page)[2] == pytest.approx(response["predictions"][0], rel=1e-3)
    assert page.locator("#path li").all_text_contents() == response["explanations"][0]["path"] != []
    expect(page.locator("#waterfall caption")).to_have_text(f"Scale: {special_names.number}")


def test_prediction_form_with_text_input_shows_word_contributions(page, client):
    rng = np.random.default_rng(0)
    filler_words = ["the", "bread", "was", "very", "and", "today", "shop", "really"]
    reviews = [" ".join([*rng.choice(filler_words, 7), ["stale", "fresh"][row % 2]]) for row in range(120)]
    dataset = upload_dataset(
        client, pl.DataFrame({"review": reviews, "liked": ["no", "yes"] * 60}).write_csv()
    )
    page.goto(f"/datasets/{dataset['id']}?target=liked")
    click_button(page, "Train")
    click_and_load(page, page.get_by_role("link", name="Open the model"))
    for word, expected_class in (("stale", "no"), ("fresh", "yes")):
        page.get_by_role("textbox", name="review").fill(f"<b>It's</b>\n{word}")
        click_button(page, "Predict")
        expect(page.locator("output")).to_have_text(expected_class)
        expect(page.locator("#words td").first).to_have_text(word)
    expect(page.locator("#exports option")).to_have_count(1)


def test_training_form_after_navigation_or_json_edit_preserves_control_values(page, rentals_id):
    page.goto(f"/datasets/{rentals_id}?target=count")
    form = page.locator("#train")
    expect(form.get_by_role("radio").first).to_have_accessible_name(re.compile("^Additive"))
    form.get_by_role("radio", name="Decision tree").check()
    form.get_by_label("Model name").fill("edited")
    form.get_by_text("Leave columns out").click()
    form.get_by_role("checkbox", name="wind").check()
    form.get_by_label("as JSON").fill('{"exclude": ["temp"], "model": {"max_depth": 2}}')
    click_and_load(page, page.locator("#columns").get_by_role("link", name="humidity"))
    expect(page.locator("#charts img").first).to_have_attribute("src", re.compile("column=humidity"))
    expect(form.get_by_role("checkbox", name="wind")).to_be_checked()
    assert read_request_body(form) == {
        "dataset": rentals_id,
        "target": "count",
        "name": "edited",
        "exclude": ["wind", "temp"],
        "model": {"kind": "tree", "max_depth": 2},
    }
    form.get_by_label("as JSON").fill('{"model": {"kind": "linear"}}')
    click_button(page, "Train")
    expect(form.get_by_role("alert")).to_contain_text(
        'model.kind to "linear", but the form sets it to "tree"'
    )


def test_target_select_lists_profile_columns_and_hides_stale_training_form(page, rentals_id):
    page.set_viewport_size(MOBILE_VIEWPORT)
    page.goto(f"/datasets/{rentals_id}?target=count")
    options = page.locator("[name=target] option:not([value=''])")
    assert options.evaluate_all("options => options.map(option => option.value)") == (
        page.locator("#columns tbody a").all_text_contents()
    )
    expect(page.locator("[name=target] option:disabled")).to_have_text("datetime (a date)")
    page.get_by_label("Target").select_option("temp")
    expect(page.locator("#train")).to_be_hidden()
    page.get_by_label("Target").select_option("count")
    expect(page.locator("#train")).to_be_visible()
    type_box = page.get_by_label("Type of temp").bounding_box()
    assert type_box["x"] + type_box["width"] <= MOBILE_VIEWPORT["width"]


def test_train_button_on_repeated_clicks_submits_one_job(page, client, rentals_id):
    name, navigation_routes = make_unique_name("once"), []
    page.goto(f"/datasets/{rentals_id}?target=count")
    page.get_by_label("Model name").fill(name)
    page.get_by_role("radio", name="Regression").check()
    # A 204 cancels the navigation, which simulates a job page that is still loading.
    page.route(
        re.compile(r"/jobs/job_\w+$"),
        lambda route: (navigation_routes.append(route), route.fulfill(status=204)),
    )
    with page.expect_response(re.compile(r"/jobs/job_\w+$")):
        page.get_by_role("button", name="Train", exact=True).dblclick(no_wait_after=True)
    click_button(page, "Train")
    page.goto("/jobs")
    assert len(client.get("/jobs", params={"name": name}).json()["items"]) == len(navigation_routes) == 1


@pytest.mark.parametrize("job_kind", ["train", "compare"])
def test_retry_form_of_failed_job_contains_original_request(page, client, rentals_id, job_kind):
    body = {
        "dataset": rentals_id,
        "target": "count",
        "name": make_unique_name("retry"),
        "exclude": ["wind"],
    }
    body |= {"filter": "temp > 1000"}
    if job_kind == "train":
        body["model"] = {"kind": "tree", "max_depth": 2}
    job = run_job(client, job_kind, **body)
    assert job["status"] == "failed"
    page.goto(f"/jobs/{job['id']}")
    assert read_request_body(page.locator("#retry")) == body
    click_and_load(page, page.get_by_role("link", name="Change it in the training form"))
    assert read_request_body(page.locator("#train")) == body
    expect(page.locator("#train .curl code")).to_contain_text(f"/jobs/{job_kind}")
    if job_kind == "train":
        page.get_by_label("as JSON").fill("")
        click_button(page, "Train")
        expect(page.get_by_role("link", name="Open the model")).to_be_visible()


def test_derive_dataset_name_in_javascript_matches_python_client(page):
    file_names = ["sales.2024.csv", "v1.2", "a.b.CSV.gz", ".csv", "...", "ds_x.xlsx", " a \u00a0b\t.tsv"]
    file_names += ["é" * 120 + ".csv", "report.final.parquet", "data"]
    page.goto("/")
    script = "async names => { const { deriveDatasetName } = await import('./static/requests.js');"
    actual_names = page.evaluate(script + "return names.map(name => deriveDatasetName(name)) }", file_names)
    assert actual_names == list(map(derive_dataset_name, file_names))


def test_reparse_form_with_changed_header_succeeds_after_discarding_column_types(page, client):
    dataset = upload_dataset(client, "code,`y`\n1,2\n3,4\n5,6\n", types="code:category")
    page.goto(f"/datasets/{dataset['id']}")
    page.get_by_text("Read wrongly?").click()
    page.locator("#reparse").get_by_label("Header row").fill("none")
    click_button(page, "Read the file again")
    expect(page.locator("#reparse [role=alert] code").first).to_have_text("types")
    page.get_by_label("Discard the column types").check()
    click_button(page, "Read the file again")
    expect(page.get_by_text("4 rows · 2 columns")).to_be_visible()


def test_error_message_with_backticks_in_column_names_renders_literal_backticks(page, client):
    dataset = upload_dataset(client, "a`b,c`d\n1,2\n3,4\n5,7\n")
    page.goto(f"/datasets/{dataset['id']}?target=unknown")
    expect(page.locator("main")).to_contain_text("'a`b', 'c`d'")
    page.goto(f"/datasets/{dataset['id']}?target=a`b")
    page.get_by_text("Leave columns out").click()
    page.get_by_label("as JSON").fill('{"weights": "unknown"}')
    click_button(page, "Train")
    expect(page.locator("#train [role=alert]")).to_contain_text("'a`b', 'c`d'")
    expect(page.locator("#train [role=alert] code")).to_have_text("weights")


def test_export_form_for_each_format_downloads_valid_file(page, client, proxied_paths):
    model_path = proxied_paths.additive
    page.goto(model_path)
    contents = {}
    for export_format in ("json", "onnx", "xlsx"):
        page.get_by_label("Format").select_option(export_format)
        name, contents[export_format] = download_file(
            page, page.get_by_role("button", name="Download the model")
        )
        assert name.endswith(f".{export_format}")
    assert contents["json"] == client.get(f"{model_path}/export").content
    onnx.checker.check_model(contents["onnx"])
    assert "Calculator" in openpyxl.load_workbook(io.BytesIO(contents["xlsx"])).sheetnames
    page.get_by_label("SQL dialect").select_option("sqlite")
    page.get_by_role("textbox", name="Table").fill("new rows")
    _, query = download_file(page, page.get_by_role("button", name="Download the SQL"))
    assert query == client.get(f"{model_path}/export?format=sql&dialect=sqlite&table=new rows").content
    page.goto(proxied_paths.imported)
    name, report = download_file(page, page.get_by_role("link", name="Download the report"))
    assert name.endswith(".html") and b"Fitwell report" in report


def test_versions_page_lists_all_versions_and_changes(page, client, proxied_paths):
    name, model_file = make_unique_name("many"), client.get(f"{proxied_paths.univariate}/export").content
    for version in range(1, 23):
        client.post("/models/import", params={"name": name}, content=model_file).raise_for_status()
        client.put(f"/models/{name}/aliases/live", json={"version": version}).raise_for_status()
    client.delete(f"/models/{name}@21").raise_for_status()
    page.goto(f"/models/{name}/versions?limit=12")
    expect(page.locator("#history")).to_contain_text("21, has been deleted, so it can't be rolled back")
    page.get_by_role("link", name="Older versions").click()
    expect(page.locator("#versions tbody a")).to_have_text(
        [f"{name}@{version}" for version in range(9, 0, -1)]
    )
    page.get_by_role("link", name="Older changes").click()
    expect(page.locator("#history tbody a")).to_have_text(["2", "1"])


def test_accept_button_after_rejected_promotion_accepts_excluded_appended_rows(page, client):
    rng, name = np.random.default_rng(0), make_unique_name("marked")
    frame = pl.DataFrame({"x": rng.normal(size=300)}).with_columns(y=3 * pl.col("x") + rng.normal(size=300))
    train_model(client, upload_dataset(client, frame[:200].write_csv(), name=name), "y", name=name)
    inverted_frame = frame[200:].with_columns(y=-pl.col("y"))
    client.post(f"/datasets/{name}/append", content=inverted_frame.write_csv()).raise_for_status()
    page.goto(f"/models/{name}")
    click_button(page, "Retrain")
    click_and_load(page, page.get_by_role("link", name="Review the marked rows"))
    click_button(page, "Accept these rows")
    expect(page.locator("#segments .badge")).to_have_text("accepted")


def test_pages_after_resource_deletions_have_no_broken_links(page, client):
    dataset_id = upload_dataset(client)["id"]
    candidates = [{"label": "all"}, {"label": "temp", "features": ["temp"]}]
    job = run_job(client, "compare", dataset=dataset_id, target="count", candidates=candidates)
    model_ids = {
        leaderboard_entry["label"]: leaderboard_entry["model_id"]
        for leaderboard_entry in job["result"]["leaderboard"]
    }
    for path in (f"/datasets/{dataset_id}", f"/models/{model_ids['all']}"):
        client.delete(path).raise_for_status()

    def assert_links_resolve(path):
        """Assert that the page at `path` mentions a deletion, and that its links to resources resolve."""
        page.goto(path)
        expect(page.locator("main")).to_contain_text("(deleted)")
        urls = page.locator("main a:not([href*='/api/'], [href^='#'])").evaluate_all(
            "links => links.map(link => link.href)"
        )
        assert {page.request.get(url).status for url in urls} == {200}

    assert_links_resolve(f"/jobs/{job['id']}")
    client.delete(f"/jobs/{job['id']}").raise_for_status()
    assert_links_resolve(f"/models/{model_ids['temp']}")
    expect(page.get_by_role("button", name="Would more rows help?")).to_have_count(0)
    page.goto(f"/jobs/{job['id']}")
    expect(page.get_by_role("link", name="See all jobs")).to_be_visible()
