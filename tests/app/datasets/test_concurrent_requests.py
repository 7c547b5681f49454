"""Page bounds, and requests whose dataset or pool process disappears, on a real server."""

import gzip
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from app.api.pagination import Paging
from app.datasets.service import list_datasets
from app.datasets.tables import Dataset
from app.jobs.schemas import JobFilter
from app.jobs.service import list_jobs
from app.jobs.tables import Job
from app.models.references import ID_PREFIX as MODEL_ID_PREFIX
from app.models.tables import Model, ModelScore
from app.models.views import list_models
from tests.support.api import assert_problem, make_unique_name, upload_dataset
from tests.support.programs import wait_until
from tests.support.serving import import_linear_model


def list_pages(client, path, **params):
    """Return the items of every page of `path`, as one list per page."""
    pages, cursor = [], {}
    while True:
        page = client.get(path, params=params | cursor).raise_for_status().json()
        pages.append(page["items"])
        if page["next_cursor"] is None:
            return pages
        cursor = {"cursor": page["next_cursor"]}


def list_page_ids(resources, list_page):
    """Return the ids on every page of `list_page(session, paging)`, as one list per page."""
    with resources.database.begin_read() as session:
        pages = [list_page(session, Paging())]
        while pages[-1].next_cursor:
            pages.append(list_page(session, Paging(cursor=pages[-1].next_cursor)))
    return [[view.id for view in page.items] for page in pages]


def test_get_rows_with_long_text_paginates_by_size(client):
    texts = [f"{index} {'é' * 400_000}" for index in range(12)]
    dataset = upload_dataset(client, "\n".join(["id,text", *(f"1,{text}" for text in texts)]))
    pages = list_pages(client, f"/datasets/{dataset['id']}/rows", limit=10_000)
    assert list(map(len, pages)) == [10, 2]
    assert [row["text"] for page in pages for row in page] == texts


def test_list_datasets_with_large_column_metadata_paginates_by_size(resources):
    with resources.database.begin_write() as session:
        for index, column_count in enumerate([1, 3_000, 3_000, 3_000, 9_000]):
            columns = [{"name": "c" * 1_000, "type": "number", "missing": 0}] * column_count
            size_fields = {"rows": 1, "group_rows": 1, "size_bytes": 1}
            session.add(
                Dataset(id=f"ds_{index}", name="wide", key="", columns=columns, notes=[], **size_fields)
            )
    ids = list_page_ids(resources, partial(list_datasets, name="wide"))
    assert ids == [["ds_4"], ["ds_3", "ds_2"], ["ds_1", "ds_0"]]


def test_list_jobs_with_large_errors_paginates_by_size(resources):
    error = {"title": "", "status": 422, "code": "invalid_request", "detail": "a" * 3_000_000}
    with resources.database.begin_write() as session:
        for index in range(3):
            session.add(Job(id=f"job_{index}", kind="train", dataset_id="ds_0", plan="{}", error=error))
    ids = list_page_ids(resources, lambda session, paging: list_jobs(session, JobFilter(), paging))
    assert ids == [["job_2", "job_1"], ["job_0"]]


@pytest.mark.parametrize("sort_key", [None, "rmse"])
def test_list_models_with_large_metadata_paginates_by_size(resources, sort_key):
    ids = [f"{MODEL_ID_PREFIX}_{index}" for index in (2, 1, 0)]
    with resources.database.begin_write() as session:
        for loss, model_id in enumerate(ids):
            session.add(Model(id=model_id, kind="linear", target="y" * 3_000_000, metrics={}))
            session.flush()
            session.add(ModelScore(model_id=model_id, metric="rmse", loss=loss))
    assert list_page_ids(resources, partial(list_models, sort=sort_key)) == [ids[:2], ids[2:]]


def test_evaluations_during_dataset_deletion_return_result_or_404(client):
    dataset = upload_dataset(client, "x,y\n" + "".join(f"{row % 997},{row % 7}\n" for row in range(400_000)))
    model_id = import_linear_model(client, make_unique_name(), 0)["id"]
    responses = []

    def evaluate_until_error():
        """Append evaluation responses to `responses` until the last one is an error."""
        while not responses or responses[-1].is_success:
            responses.append(
                client.post(f"/models/{model_id}/evaluate?by=x", json={"dataset": dataset["id"]})
            )

    with ThreadPoolExecutor() as executor:
        for _ in range(4):
            executor.submit(evaluate_until_error)
        wait_until(lambda: responses)
        client.delete(f"/datasets/{dataset['id']}").raise_for_status()
    assert {response.status_code for response in responses} == {200, 404}


@pytest.mark.parametrize("route", ["rows", "profile", "plots/scatter"])
def test_dataset_route_with_missing_file_and_existing_database_row_returns_503(server, route):
    directory = server.data_dir / "store" / "datasets"
    initial_files = set(directory.glob("*"))
    dataset = upload_dataset(server.client)
    for file in set(directory.glob("*")) - initial_files:
        file.unlink()
    try:
        assert_problem(server.client.get(f"/datasets/{dataset['id']}/{route}"), 503, "storage_unavailable")
    finally:
        server.client.delete(f"/datasets/{dataset['id']}")


@pytest.mark.slow
def test_upload_with_parser_killed_after_decompression_stores_all_rows_and_logs_signal(start_server):
    server = start_server(workers=0, use_fork_server=False)
    content = gzip.compress(b"x,y\n" + b"1.5,2020-01-02\n" * 3_000_000, 1)
    with ThreadPoolExecutor() as executor:
        upload = executor.submit(upload_dataset, server.client, content)
        wait_until(lambda: list(server.data_dir.glob("scratch/*/unpacked-*")))
        for process in psutil.Process(server.process.pid).children():
            process.kill()
        assert upload.result()["rows"] == 3_000_000
    assert "the pool process was ended by signal 9" in server.read_log()
