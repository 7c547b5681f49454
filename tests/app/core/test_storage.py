"""Multipart uploads to a real S3 server."""

import random

from app.core import storage


def test_put_file_beyond_part_count_limit_uses_larger_parts(bucket, tmp_path, monkeypatch):
    content = random.Random(0).randbytes((16 << 20) + 1)
    (tmp_path / "file").write_bytes(content)
    monkeypatch.setattr(storage, "_MAX_PART_COUNT", 2)
    for name, value in bucket.variables.items():
        monkeypatch.setenv(name, value)
    store = storage.Store(bucket.url, tmp_path)
    store.put_file("outputs/file", tmp_path / "file")
    stored_object = store.objects.get("outputs/file")
    assert stored_object.meta["e_tag"].strip('"').endswith("-2")  # S3 appends the part count
    assert stored_object.bytes() == content
    store.download_file("outputs/file", tmp_path / "copy")  # in several ranges
    assert (tmp_path / "copy").read_bytes() == content
