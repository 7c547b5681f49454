"""A real server on a full file system, and on a read-only installation."""

import shutil
import subprocess
from contextlib import closing, contextmanager

import pytest

from app.core.disk_reserve import RESERVE_BYTES, release_disk_reserve
from app.core.resources import open_resources
from app.core.settings import Settings
from tests.support.api import assert_problem, train_model, upload_dataset
from tests.support.server import ROOT, Server


@contextmanager
def mount_file_system(directory, *arguments):
    """Run `mount` with `arguments` at `directory`, and unmount after the block. Skip the test on failure."""
    directory.mkdir()
    result = subprocess.run(["mount", *arguments, directory], capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"can't mount a file system: {result.stderr}")
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def fill_disk(directory):
    """Append to a file in `directory` until its file system has no free space."""
    with (directory / "filler").open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(1 << 16))


def test_full_disk_rejects_upload_but_allows_cancel_delete_and_prune(tmp_path):
    with (
        mount_file_system(tmp_path / "disk", "-t", "tmpfs", "-o", "size=64m", "tmpfs") as disk,
        closing(Server(tmp_path, data_dir=disk / "data", workers=0)) as server,
    ):
        client = server.start().client
        used_id, *unused_ids = (upload_dataset(client)["id"] for _ in range(3))
        job_id = client.post("/jobs/train", json={"dataset": used_id, "target": "count"}).json()["id"]
        fill_disk(disk)
        assert_problem(client.post("/datasets", content="x\n1\n2\n"), 507, "storage_full")
        for method, path in [
            ("POST", f"/jobs/{job_id}/cancel"),
            ("DELETE", f"/jobs/{job_id}"),
            ("DELETE", f"/datasets/{used_id}"),
        ]:
            fill_disk(disk)
            response = client.request(method, path)
            assert response.is_success, response.text

        server.stop()
        fill_disk(disk)
        response = server.start().client.delete(f"/datasets/{unused_ids.pop()}")
        assert response.is_success, response.text

        server.stop()
        fill_disk(disk)
        assert f"{len(unused_ids)} datasets" in server.run_cli("prune", "--older-than", "0s").stdout
        assert list((disk / "data/store").rglob("*.parquet")) == []


@pytest.mark.slow
def test_job_on_read_only_installation_caches_kernels_in_data_directory(start_server, tmp_path):
    with mount_file_system(tmp_path / "installation", "-o", "bind,ro", ROOT) as installation:
        cache_variables = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), installation)
        server = start_server(PYTHONPATH=installation, **cache_variables)
        dataset = upload_dataset(server.client)
        assert train_model(server.client, dataset, "count", features=["temp"])["metrics"]["train"]["r2"] > 0
        assert list((server.data_dir / "kernels").rglob("*.nbi"))
        assert server.root.get("/readyz").json() == {"status": "ok"}


def test_disk_reserve_with_nested_releases_is_restored_after_outermost_exit(tmp_path):
    with mount_file_system(tmp_path / "disk", "-t", "tmpfs", "-o", "size=64m", "tmpfs") as disk:
        database = open_resources(Settings(data_dir=disk)).database
        with release_disk_reserve(database):
            pass
        fill_disk(disk)
        with release_disk_reserve(database):
            with release_disk_reserve(database):
                pass
            assert shutil.disk_usage(disk).free >= RESERVE_BYTES
        assert shutil.disk_usage(disk).free == 0
