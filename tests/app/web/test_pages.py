"""End-to-end tests of the pages in headless Chromium."""

import json
import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.api import RENTALS, make_unique_name, train_model, upload_dataset
from tests.support.browser import MOBILE_VIEWPORT, open_page
from tests.support.programs import allocate_port, require_program


def assert_charts_loaded(page, min_count=1):
    """Assert that `page` has at least `min_count` chart images, and that all of them loaded."""
    page.wait_for_load_state()
    image_widths_px = page.locator("figure img").evaluate_all(
        "images => images.map(image => image.naturalWidth)"
    )
    assert len(image_widths_px) >= min_count and all(image_widths_px)


def run_form_curl_command(form, **env):
    """Run the curl command that `form` displays, with the variables `env`, and return its parsed JSON."""
    form.page.wait_for_load_state()  # a script writes the command
    command = form.locator(".curl code").text_content()
    require_program("curl")
    env = {"PATH": os.environ["PATH"]} | env
    return json.loads(
        subprocess.run(
            command, shell=True, env=env, cwd=RENTALS.parent, capture_output=True, check=True
        ).stdout
    )


def focus_control_and_press_key(page, locator, key="Enter"):
    """Focus `locator` on `page` using only Tab, then press `key`. Fail the test after 80 Tab presses."""
    expect(locator).to_be_visible()
    page.wait_for_load_state()
    for _ in range(80):
        if locator.evaluate("control => control === document.activeElement"):
            return page.keyboard.press(key)
        page.keyboard.press("Tab")
    return pytest.fail("`locator` was not focused after 80 Tab presses")


def test_page_prediction_after_upload_comparison_and_promotion_matches_curl(browser, server, client):
    name = make_unique_name("demand")
    train_model(client, upload_dataset(client), "count", name=name, features=["wind"])
    with open_page(browser, server.url, server.key) as page:
        page.goto(server.url)
        page.locator("[type=file]").set_input_files(RENTALS)
        expect(page.get_by_text("360 rows · 7 columns")).to_be_visible()
        page.get_by_label("Target").select_option("count")
        page.get_by_role("button", name="Continue").click()
        page.get_by_label("Model name").fill(name)
        assert_charts_loaded(page, 4)
        page.get_by_role("radio", name="Compare several").check()
        page.get_by_role("button", name="Train").click()

        expect(page.get_by_role("heading", name="Which model wins?")).to_be_visible()
        assert_charts_loaded(page)
        page.get_by_role("link", name="Open the winner").click()
        assert_charts_loaded(page, 5)
        page.get_by_role("button", name="Make this version live").click()
        expect(page.locator("h1")).to_have_text(f"{name}@2 live")
        assert client.get(f"/models/{name}").json()["version"] == 2

        page.wait_for_load_state()
        page.get_by_role("spinbutton", name="temp").fill("21.5")
        page.get_by_role("combobox", name="weather").select_option("rain")
        (curl_prediction,) = run_form_curl_command(page.locator("#predict"), FITWELL_KEY=server.key)[
            "predictions"
        ]
        expect(page.locator("output")).to_have_text(f"{curl_prediction:.4g}")
        assert '"temp":21.5' in page.locator("#predict .curl code").text_content()


@pytest.mark.parametrize("has_cookie", [True, False])
def test_api_docs_example_with_cookie_or_bearer_key_returns_201(browser, server, has_cookie):
    with open_page(browser, server.url, server.key if has_cookie else None) as page:
        page.goto(f"{server.url}/docs")
        if not has_cookie:
            page.get_by_role("button", name="Authorize", exact=True).click()
            page.locator(".modal-ux input").fill(server.key)
            page.locator(".modal-ux button.authorize").click()
            page.locator(".modal-ux button.btn-done").click()
        operation = page.locator(".opblock[id$=upload_dataset]")
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Execute").click()
        expect(operation.locator(".live-responses-table .response .response-col_status")).to_have_text("201")


def test_pages_in_mobile_viewport_fit_width_and_escape_names(browser, server, resource_paths, special_names):
    expected_texts_by_path = {
        "/": [],
        "/datasets": [],
        "/jobs": [],
        "/models": [],
        f"{resource_paths.dataset}?target={special_names.label}": [
            special_names.script,
            special_names.path,
            special_names.group,
            *special_names.levels,
        ],
        f"{resource_paths.linear}/score?dataset={resource_paths.dataset.split('/')[-1]}": [],
        resource_paths.comparison: [special_names.script, special_names.path],
        resource_paths.imported: [special_names.script, special_names.label],
        resource_paths.multinomial: [
            special_names.script,
            special_names.path,
            special_names.number,
            *special_names.levels,
        ],
    }
    with open_page(browser, server.url, server.key, viewport=MOBILE_VIEWPORT) as page:
        for path, texts in expected_texts_by_path.items():
            assert page.goto(server.url + path).ok
            assert page.evaluate("document.documentElement.scrollWidth") <= MOBILE_VIEWPORT["width"], path
            assert page.locator("main :is(script, b, i, img[src=x])").count() == 0
            content = page.locator("main").text_content()
            assert all(text in content for text in texts), path
            assert "`" not in content, path
            assert_charts_loaded(page, min_count=bool(texts))

        page.get_by_role("button", name="Predict").click()
        expect(page.locator("output")).to_have_text(
            run_form_curl_command(page.locator("#predict"), FITWELL_KEY=server.key)["predictions"][0]
        )
        expect(page.locator("#probabilities")).to_contain_text("<script>")


def test_dataset_page_with_target_leakage_excludes_leaking_columns_from_training_form(
    browser, server, client
):
    rows = [(row * 7 % 31, row * 11 % 37, row * 13 % 41) for row in range(60)]
    dataset = upload_dataset(client, "a,b,c,total\n" + "".join(f"{a},{b},{c},{a + b}\n" for a, b, c in rows))
    with open_page(browser, server.url, server.key) as page:
        page.goto(f"{server.url}/datasets/{dataset['id']}?target=total")
        expect(page.locator("#train .curl code")).to_contain_text('"exclude":["a","b"]')
        expect(page.locator(".notice.warning code")).to_have_text("exclude")


def test_dataset_page_with_many_columns_paginates_column_table(browser, server, client):
    rows = [[f"c{index}" for index in range(410)]]
    rows += [[(row * (index % 409 + 1) + row**2) % 1_009 for index in range(410)] for row in range(30)]
    dataset = upload_dataset(client, "\n".join(",".join(map(str, row)) for row in rows))
    with open_page(browser, server.url, server.key) as page:
        page.route("**/plots/**", lambda route: route.fulfill(status=204))
        page.goto(f"{server.url}/datasets/{dataset['id']}?target=c0")
        expect(page.locator("#columns tbody tr")).to_have_count(200)
        expect(page.locator("#train input[value=c409]")).to_be_checked()  # a leak on another page
        page.locator("#columns [name=page]").fill("3")
        page.get_by_role("button", name="Show the page").click()
        expect(page.locator("#columns tbody a")).to_have_text(rows[0][400:])
        expect(page.locator("section", has_text="First rows").locator("th")).to_have_text(rows[0][400:])
        expect(page.locator("select[name=target]")).to_have_value("c0")


def test_page_of_running_job_shows_training_cost_and_cancel_button_cancels_job(browser, server, client):
    solver = {"kind": "sgd", "max_epochs": 1_000_000, "tol": 0}
    job = client.post(
        "/jobs/train",
        json={"dataset": upload_dataset(client)["id"], "target": "count", "model": {"solver": solver}},
    ).json()
    try:
        with open_page(browser, server.url, server.key) as page:
            page.goto(f"{server.url}/jobs/{job['id']}")
            expect(page.locator("[data-stage]")).to_contain_text(re.compile(r"epoch [\d,]+ · cost \d"))
            expect(page.get_by_alt_text("The cost by epoch so far")).not_to_have_js_property(
                "naturalWidth", 0
            )
            page.get_by_role("button", name="Cancel the job").click()
            expect(page.get_by_text("The job was cancelled")).to_be_visible()
    finally:
        client.post(f"/jobs/{job['id']}/cancel")


def test_pages_on_client_error_show_problem_detail(browser, server, resource_paths):
    with open_page(browser, server.url, server.key, allowed_error_pattern="status of 4") as page:
        assert page.goto(f"{server.url}/models/<b>").status == 404
        expect(page.locator("main")).to_contain_text("'<b>' is not a model's id")
        page.goto(server.url)
        page.locator("[type=file]").set_input_files(
            {"name": "empty.csv", "mimeType": "text/csv", "buffer": b"\n"}
        )
        expect(page.get_by_role("alert")).to_contain_text(re.compile("empty|no rows"))


@pytest.mark.parametrize(
    "external_url", ["//example.invalid", "/\\example.invalid", "/\t/example.invalid", "javascript:1"]
)
def test_sign_in_with_external_next_url_redirects_to_root(server, external_url):
    assert 'data-redirect="/"' in server.root.get("/sign-in", params={"next": external_url}).text


def test_pages_under_path_prefix_support_keyboard_only_flow(browser, start_server):
    port = allocate_port()
    base_url = f"http://127.0.0.1:{port}/tools/fitwell"
    key = (
        start_server(port=port, public_url=base_url)
        .run_cli("keys", "create", "--scope", "write")
        .stdout.strip()
    )
    with open_page(browser, base_url) as page:
        page.goto(f"{base_url}/models")
        expect(page.get_by_label("Key")).to_be_focused()
        page.keyboard.type(key)
        page.keyboard.press("Enter")
        focus_control_and_press_key(page, page.get_by_role("link", name="Add a table"))
        focus_control_and_press_key(page, page.get_by_role("button", name="Try a sample table"))
        focus_control_and_press_key(page, page.get_by_label("Target"), "End")
        focus_control_and_press_key(page, page.get_by_role("button", name="Continue"))
        focus_control_and_press_key(page, page.get_by_role("radio", name="Additive model"), "ArrowDown")
        focus_control_and_press_key(page, page.get_by_role("button", name="Train"))
        focus_control_and_press_key(page, page.get_by_role("link", name="Open the model"))
        focus_control_and_press_key(page, page.get_by_role("button", name="Predict"))
        (curl_prediction,) = run_form_curl_command(page.locator("#predict"), FITWELL_KEY=key)["predictions"]
        expect(page.locator("output")).to_have_text(f"{curl_prediction:.4g}")
        assert_charts_loaded(page, 5)
        assert key not in page.content() + page.evaluate("document.cookie") + page.url

        page.get_by_role("button", name="Sign out").press("Enter")
        expect(page.get_by_label("Key")).to_be_visible()
        page.goto(f"{base_url}/")
        expect(page.get_by_label("Key")).to_be_visible()
