"""The pool task that exports a stored model as a workbook, which holds the GIL for up to several seconds."""

from engine.prediction.predictor import Predictor
from engine.spec.results import TrainingRecord

WORKBOOK_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"


def export_stored_workbook(predictor_json: bytes, record: TrainingRecord | None) -> bytes:
    """Return the .xlsx file of the model file `predictor_json`, whose training `record` may be absent."""
    from engine.export.workbook.writer import export_workbook  # lazy, so that only the pool loads XlsxWriter

    return export_workbook(Predictor.from_json(predictor_json), record)
