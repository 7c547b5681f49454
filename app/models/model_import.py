"""Validation and storage of an uploaded model file."""

from app.api.idempotency import IdempotencyContext
from app.core.process_pool import ProcessPool
from app.core.resources import Resources
from app.models.cache import ModelCache
from app.models.loaded_model import validate_model_file
from app.models.references import resolve_model
from app.models.schemas import ImportedModel
from app.models.service import PublishResult, publish_model, serialize_predictor
from app.models.tables import Model
from app.models.views import build_model_detail
from engine.prediction.model_file import check_file_start, check_required_keys
from engine.prediction.predictor import Predictor

# Validation of a file of the wrong shape holds the GIL, and can take 100 times the file's size in memory.
_MAX_INLINE_VALIDATION_BYTES = 1 << 19


def import_model_file(
    resources: Resources,
    cache: ModelCache,
    validation_pool: ProcessPool,
    idempotency: IdempotencyContext,
    model_json: bytes,
    name: str | None,
    promote: bool,
) -> ImportedModel:
    """Validate the model file `model_json`, store it as the next version of `name`, and refresh `cache`.

    A large file is first validated in `validation_pool`. `promote` requests that the version become `live`.
    Return the stored model's details, or those of the original model if the key of `idempotency` is repeated.
    """
    check_file_start(model_json)
    if len(model_json) > _MAX_INLINE_VALIDATION_BYTES:
        check_required_keys(model_json)
        validation_pool.run_task(validate_model_file, model_json)
    predictor = Predictor.from_json(model_json)
    serialized_model = serialize_predictor(predictor)
    publish_result: PublishResult | None = None

    def create_model() -> str:
        """Store `serialized_model`, assign the result to `publish_result`, and return the model id."""
        nonlocal publish_result
        publish_result = publish_model(session, serialized_model, name=name, promote=promote)
        return publish_result.model_id

    with cache.refresh_after_commit(resources.database.begin_write()) as session:
        model_id = idempotency.create_resource_once(session, model_json, Model, create_model)
    with resources.database.begin_read() as session:
        model_detail = build_model_detail(session, resolve_model(session, model_id), predictor)
    return ImportedModel(**dict(model_detail), promotion=publish_result.promotion if publish_result else None)
