"""Tests of `ModelCache` and `publish_model`, without a server."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from app.models import aliases
from app.models.cache import ModelCache
from app.models.service import publish_model, serialize_predictor
from engine.prediction.predictor import Predictor
from tests.support.serving import build_linear_model_file

SERIALIZED_MODEL = serialize_predictor(Predictor.from_json(json.dumps(build_linear_model_file(1))))


def publish_versions(resources, name, version_count=1, **options):
    """Publish `version_count` copies of `SERIALIZED_MODEL` under `name`; return the publish results."""
    with resources.database.begin_write() as session:
        return [publish_model(session, SERIALIZED_MODEL, name=name, **options) for _ in range(version_count)]


def test_cache_over_capacity_evicts_unaliased_models_first(resources):
    cache = ModelCache(
        replace(resources, settings=resources.settings.model_copy(update={"model_cache_mb": 1}))
    )
    live_id, *unaliased_ids = (
        publish_result.model_id for publish_result in publish_versions(resources, "m", 80)
    )
    cache.refresh_models()
    cache.preload_models(60)
    assert len(cache) == 1
    for model_id in unaliased_ids:
        assert cache.get_model(model_id).id == model_id
        assert cache.size_bytes <= 1 << 20
    assert cache.get_cached_model(unaliased_ids[0]) is None
    assert cache.get_cached_model(unaliased_ids[-1]).id == unaliased_ids[-1]
    assert cache.get_cached_model("m").id == live_id


def test_cache_after_alias_update_contains_new_version_without_a_miss(resources):
    cache = ModelCache(resources)
    publish_versions(resources, "m", 2)
    cache.refresh_models()
    assert cache.get_model("m").version == 1
    with cache.refresh_after_commit(resources.database.begin_write()) as session:
        aliases.set_alias(session, "m", "live", 2)
    assert cache.get_cached_model("m").version == cache.get_cached_model("m@live").version == 2


def test_promotion_of_model_whose_job_predates_live_model_is_rejected(resources):
    publish_versions(resources, "m")
    [publish_result] = publish_versions(
        resources, "m", promote=True, submitted_at=datetime.now(UTC) - timedelta(minutes=1)
    )
    assert not publish_result.promotion.promoted and "submitted before" in publish_result.promotion.reason
