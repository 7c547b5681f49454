"""Browser pages that fail a test on any unexpected error."""

import re
from contextlib import contextmanager

MOBILE_VIEWPORT = {"width": 360, "height": 740}
_EMPTY_SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>'


@contextmanager
def open_page(browser, root, key=None, allowed_error_pattern="$^", has_charts=True, **options):
    """Yield a new page of `browser`, signed in to the server at the URL `root` if `key` is not None.

    `options` configure the browser context. Unless `has_charts`, chart requests receive an empty image, which
    saves rendering them. On exit, assert that there was no console error, dialog or request outside `root`,
    except those that match `allowed_error_pattern`.
    """
    errors = []
    with browser.new_context(**options) as context:
        if key:
            context.request.post(f"{root}/api/v1/session", headers={"Authorization": f"Bearer {key}"})
        page = context.new_page()
        page.set_default_timeout(60_000)
        if not has_charts:
            page.route(
                "**/plots/**", lambda route: route.fulfill(body=_EMPTY_SVG, content_type="image/svg+xml")
            )
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda request: request.url.startswith((f"{root}/", "data:")) or errors.append(request.url),
        )
        yield page
    assert [error for error in errors if not re.search(allowed_error_pattern, error)] == []


def click_button(page, name):
    """Click the button of `page` whose accessible name is exactly `name`, once its scripts have run."""
    button = page.get_by_role("button", name=name, exact=True)
    button.wait_for()
    page.wait_for_load_state()
    button.click()


def click_and_load(page, locator):
    """Click `locator`, and wait until the next document of `page` has loaded."""
    with page.expect_event("load"):
        locator.click()


def choose_file(page, name, content):
    """Set the file input of `page` to a file called `name` with the bytes `content`, once the page loads."""
    page.wait_for_load_state()
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    page.locator("[type=file]").set_input_files(file)


def download_file(page, locator):
    """Click `locator` on `page`, and return the name and the bytes of the file that it downloads."""
    with page.expect_download() as download_info:
        locator.click()
    return download_info.value.suggested_filename, download_info.value.path().read_bytes()
