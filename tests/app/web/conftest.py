"""Shared fixtures: a browser, a table with HTML and Vega special characters in its names, and its models."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.api import make_unique_name, run_job, train_model, upload_dataset
from tests.support.nginx import read_documented_location, run_nginx
from tests.support.programs import allocate_port, require_program
from tests.support.server import Server

SCRIPT = "<script>alert(1)</script>"
NAMES = SimpleNamespace(
    script=SCRIPT,
    path="a.b[0]",
    group='"><img src=x>',
    number="it's \\ & {{7}}",
    label="<b>c.d[1]</b>",
    levels=["<script>", "a.b[0]", "constructor", "__proto__"],
    classes=["<i>no</i>", "yes\" 'x'"],
)


@pytest.fixture(scope="module")
def browser():
    """Launch Chromium for one module, because Playwright occupies the main thread's event loop."""
    chromium = require_program("chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def proxied_site(tmp_path_factory, _postgres):
    """Yield the `url`, `key`, `client` and `server` of a Postgres-backed server behind nginx.

    nginx terminates TLS and serves it under the URL path prefix /fitwell.
    """
    directory, port = tmp_path_factory.mktemp("proxied"), allocate_port()
    url = f"https://127.0.0.1:{port}/fitwell"
    server = Server(directory / "server", database_url=_postgres.create_database(), public_url=url)
    try:
        key = server.start().run_cli("keys", "create", "--scope", "write").stdout.strip()
        server.client.headers["Authorization"] = f"Bearer {key}"
        with run_nginx(directory, port, read_documented_location(server.port), has_tls=True):
            yield SimpleNamespace(url=url, key=key, client=server.client, server=server)
    finally:
        server.close()


@pytest.fixture(scope="session")
def special_names():
    """Return the column names, levels and class labels of `sample_frame`, which all need escaping."""
    return NAMES


@pytest.fixture(scope="session")
def sample_frame():
    """Return 240 generated rows: two numeric inputs, a category, a binary label and a numeric target."""
    rng = np.random.default_rng(1)
    normal_feature, uniform_feature, level_indices = (
        rng.normal(size=240),
        rng.uniform(0, 5, 240),
        rng.integers(0, 4, 240),
    )
    return pl.DataFrame(
        {
            NAMES.script: normal_feature,
            NAMES.path: uniform_feature,
            NAMES.group: np.array(NAMES.levels)[level_indices],
            NAMES.label: np.array(NAMES.classes)[
                (2 * normal_feature + uniform_feature - 2.5 > rng.logistic(size=240)) * 1
            ],
            NAMES.number: 3 * normal_feature - uniform_feature + 2 * level_indices + rng.normal(size=240),
        }
    )


@pytest.fixture(scope="session")
def resource_paths(client, sample_frame):
    """Create a dataset of `sample_frame`, models and jobs on the shared server; return their URL paths."""
    return create_resources(client, sample_frame)


@pytest.fixture(scope="module")
def proxied_paths(proxied_site, sample_frame):
    """Create a dataset of `sample_frame`, models and jobs on the proxied server; return their URL paths."""
    return create_resources(proxied_site.client, sample_frame)


def create_resources(client, frame):
    """Create a dataset of `frame`, models and jobs with `client`, and return their API and page paths."""
    dataset = upload_dataset(client, frame.write_csv(), name=make_unique_name("special-characters"))["id"]
    regression_spec = {"target": NAMES.number, "exclude": [NAMES.label]}
    specs = {
        "linear": regression_spec | {"name": make_unique_name("linear")},
        "lasso": regression_spec | {"model": {"penalty": "lasso"}},
        "gradient_descent": regression_spec
        | {
            "model": {"solver": {"kind": "batch_gd", "early_stopping": {"patience": 5}}},
            "validation": {"kind": "holdout"},
        },
        "tree": regression_spec | {"model": {"kind": "tree"}},
        "additive": regression_spec | {"model": {"kind": "additive", "pairs": [[NAMES.script, NAMES.group]]}},
        "univariate": {"target": NAMES.number, "features": [NAMES.script]},
        "classifier": {
            "target": NAMES.label,
            "features": [NAMES.script, NAMES.path],
            "validation": {"kind": "none"},
        },
        "multinomial": {"target": NAMES.group},
    }
    model_paths = {
        kind: f"/models/{train_model(client, dataset, **spec)['model_id']}" for kind, spec in specs.items()
    }
    shifted_rows = frame.with_columns(pl.col(NAMES.script) + 2).to_dicts()
    client.post(f"{model_paths['linear']}/predict", json={"rows": shifted_rows}).raise_for_status()
    client.post(f"{model_paths['linear']}/evaluate", json={"dataset": dataset}).raise_for_status()
    candidates = [{"label": SCRIPT}, {"label": NAMES.path, "features": [NAMES.path]}]
    jobs = {
        "comparison": run_job(client, "compare", dataset=dataset, candidates=candidates, **regression_spec),
        "curve": run_job(client, "curve", dataset=dataset, vary="training_size", **regression_spec),
        "training": client.get(
            f"/jobs/{client.get(model_paths['gradient_descent']).json()['job_id']}"
        ).json(),
    }
    assert [job["error"] for job in jobs.values()] == [None] * len(jobs)
    import_response = client.post(
        "/models/import", content=client.get(f"{model_paths['classifier']}/export").content
    )
    return SimpleNamespace(
        **model_paths,
        **{kind: f"/jobs/{job['id']}" for kind, job in jobs.items()},
        with_datetime=f"/models/{train_model(client, upload_dataset(client), 'count')['model_id']}",
        dataset=f"/datasets/{dataset}",
        imported=f"/models/{import_response.raise_for_status().json()['id']}",
    )
