"""The pages from a workbook to a rollback, directly and behind a TLS proxy with a path prefix on Postgres."""

import io
import re

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect

from tests.support.api import make_unique_name, train_model, upload_dataset
from tests.support.browser import choose_file, click_and_load, click_button, download_file, open_page
from tests.support.workbooks import build_workbook

PAGE_OPTIONS = {"has_charts": False, "ignore_https_errors": True}


def generate_sales(row_count, seed):
    """Generate `row_count` rows from `seed`, in which `sales` depends on `price` and on a store's code."""
    rng = np.random.default_rng(seed)
    store_indices, prices = rng.integers(0, 3, row_count), rng.uniform(1, 9, row_count).round(2)
    sales = 100 + np.array([0, 30, 10])[store_indices] - 5 * prices + rng.normal(size=row_count)
    return pl.DataFrame({"store": 101 + store_indices, "price": prices, "sales": sales.round(1)})


def build_sales_workbook():
    """Return a workbook whose table is on the second sheet, below a title and above a totals row."""
    sales = generate_sales(200, seed=0)
    return build_workbook(
        Budget=[["month", "budget"], *([month, 100 * month] for month in range(1, 13))],
        Sales=[["Sales by store"], [], sales.columns, *sales.rows(), ["Total", None, sales["sales"].sum()]],
    )


def upload_and_correct_workbook(page, file_name):
    """Upload the workbook as `file_name`, and correct its sheet, its header and the type of `store`."""
    choose_file(page, file_name, build_sales_workbook())
    expect(page.get_by_text("12 rows · 2 columns")).to_be_visible()
    page.get_by_text("Read wrongly?").click()
    page.locator("#reparse").get_by_label("Sheet").fill("Sales")
    page.locator("#reparse").get_by_label("Header row").fill("3")
    click_and_load(page, page.get_by_role("button", name="Read the file again"))
    expect(page.get_by_text("200 rows · 3 columns")).to_be_visible()
    page.get_by_label("Type of store").select_option(label="category")
    click_and_load(page, page.get_by_role("button", name="Apply the types"))


def score_frame_from_page(page, file_name, input_frame):
    """Upload `input_frame` as `file_name` from the model's `page`, and score it in a batch job.

    The job adds explanation columns and uses `strict` validation. Return its downloaded output as a frame.
    """
    click_and_load(page, page.get_by_role("link", name="Score or evaluate"))
    choose_file(page, file_name, input_frame.write_csv().encode())
    page.get_by_label("Add the reasons").check()
    page.get_by_label("Fail a row").check()
    page.wait_for_load_state()
    click_button(page, "Score the table")
    _, content = download_file(page, page.get_by_role("link", name="Download the predictions"))
    return pl.read_csv(io.BytesIO(content))


@pytest.mark.parametrize("site_fixture", ["server", "proxied_site"])
def test_page_workflow_from_workbook_upload_to_rollback_matches_api_state(browser, request, site_fixture):
    site, dataset_name = request.getfixturevalue(site_fixture), f"{make_unique_name('shop')}.2024"
    client, model_name = site.client, make_unique_name("sales")
    with open_page(browser, site.url, **PAGE_OPTIONS) as page:
        page.goto(f"{site.url}/")
        page.get_by_label("Key").fill(site.key)
        click_and_load(page, page.get_by_role("button", name="Sign in"))
        upload_and_correct_workbook(page, f"{dataset_name}.xlsx")
        dataset_url = page.url
        page.get_by_label("Target").select_option("sales")
        click_and_load(page, page.get_by_role("button", name="Continue"))
        page.get_by_label("Model name").fill(model_name)
        click_button(page, "Train")
        page.get_by_role("link", name="Open the model").click()
        expect(page.locator("h1")).to_have_text(f"{model_name}@1 live")
        model = client.get(f"/models/{model_name}").json()
        assert (model["kind"], model["dataset_name"]) == ("additive", dataset_name)
        assert [model_input["type"] for model_input in model["inputs"]] == ["category", "number"]

        # The file has the training file's name, and must not replace its dataset.
        input_frame = pl.DataFrame({"order": ["a", "<b>b</b>", "c"], "store": [101, 999, 103], "price": 2.5})
        output = score_frame_from_page(page, f"{dataset_name}.csv", input_frame)
        response = client.post(f"/models/{model_name}/predict", json={"rows": input_frame.to_dicts()}).json()
        first_prediction, _, last_prediction = response["predictions"]
        assert output["prediction"].to_list() == [first_prediction, None, last_prediction]
        assert output["order"].equals(input_frame["order"]) and output["reason_1"][0] in ("store", "price")
        expect(page.locator("#errors tbody td")).to_have_text(
            ["2", "unseen_category: store", "<b>b</b>", "999", "2.5"]
        )

        page.goto(dataset_url)
        choose_file(page, "week.csv", generate_sales(120, seed=1).write_csv().encode())
        expect(page.get_by_text("320 rows · 3 columns")).to_be_visible()
        page.wait_for_load_state()
        click_button(page, f"Retrain {model_name}")
        expect(page.get_by_text(f"{model_name}@2 became live")).to_be_visible()
        assert client.get(f"/models/{model_name}").json()["rows"] == 320

        click_and_load(page, page.get_by_role("link", name="Open the model"))
        click_and_load(page, page.get_by_role("link", name="history and rollback"))
        click_button(page, "Roll back to version 1")
        expect(page.locator("#history tbody td:first-child")).to_contain_text(
            ["Rolled back", "Promoted version 2", "First version"]
        )
        assert client.get(f"/models/{model_name}").json()["version"] == 1
        expect(page.get_by_role("button", name="Roll back")).to_have_count(0)


def test_pages_with_read_key_offer_only_permitted_actions(browser, proxied_site):
    client, name = proxied_site.client, make_unique_name("demand")
    dataset_id = upload_dataset(client)["id"]
    for _ in range(2):
        model_id = train_model(client, dataset_id, "count", name=name)["model_id"]
    client.put(f"/models/{name}/aliases/live", json={"version": 2}).raise_for_status()
    read_key = proxied_site.server.run_cli("keys", "create", "--scope", "read").stdout.strip()
    expected_calls_by_path = {
        "/": [],
        f"/datasets/{dataset_id}?target=count": [],
        f"/models/{name}/versions": [],
        f"/models/{name}@1": ["predict", "export", "export"],
        f"/models/{model_id}/score": [],
        f"/models/{model_id}/score?dataset={dataset_id}": ["evaluate"],
    }
    with open_page(browser, proxied_site.url, read_key, **PAGE_OPTIONS) as page:
        for path, expected_calls in expected_calls_by_path.items():
            assert page.goto(proxied_site.url + path).ok
            form_api_calls = page.locator("main [data-call]").evaluate_all(
                "forms => forms.map(form => form.dataset.call)"
            )
            assert [re.sub(r".*/|\?.*", "", call) for call in form_api_calls] == expected_calls, path
            expect(page.get_by_text("read-only key")).to_be_visible()
        click_button(page, "Evaluate")
        expect(page.locator("#evaluation")).to_contain_text("360 rows scored")
        (evaluation,) = client.get(f"/models/{model_id}/evaluations").json()["items"]
        rmse_cell = page.get_by_role("row", name="RMSE").locator("td").first
        expect(rmse_cell).to_have_text(f"{evaluation['metrics']['rmse']:.4g}")


def test_job_page_during_server_outage_shows_banner_and_sign_out_error(browser, proxied_site):
    client, url = proxied_site.client, proxied_site.url
    model_spec = {"solver": {"kind": "sgd", "max_epochs": 1_000_000, "tol": 0}}
    spec = {"dataset": upload_dataset(client)["id"], "target": "count", "model": model_spec}
    job_id = client.post("/jobs/train", json=spec).json()["id"]
    error_pattern = "status of 502|net::ERR_"
    with open_page(browser, url, proxied_site.key, error_pattern, **PAGE_OPTIONS) as page:
        page.goto(f"{url}/jobs/{job_id}")
        expect(page.locator("#outage")).to_be_hidden()
        proxied_site.server.stop()
        try:
            expect(page.locator("#outage")).to_be_visible()
            click_button(page, "Sign out")
            expect(page.locator("#sign-out")).to_contain_text("Sign-out failed. No response from the server.")
        finally:
            proxied_site.server.start()
        expect(page.locator("#outage")).to_be_hidden()
        expect(page.locator("[data-stage]")).not_to_have_text("Reconnecting")
    client.post(f"/jobs/{job_id}/cancel").raise_for_status()
