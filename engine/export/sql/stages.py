"""Division of a graph of SQL expressions into stages that compute each shared expression once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from engine.export.graph.nodes import sort_nodes_topologically
from engine.export.sql.expressions import Dialect, Sql, format_literal

STEP_PREFIX = "_fitwell_"
# SQLite's parser stack has 100 entries, and each level of an expression may use several.
_MAX_EXPRESSION_DEPTH = 12


@dataclass(frozen=True)
class Stage:
    """The select list of one subquery."""

    steps: list[str] = field(default_factory=list)
    """Each is `expression AS name`, and references only the steps of earlier stages."""
    forwarded_names: list[str] = field(default_factory=list)
    """The names of the earlier stages' steps that a later stage or a result references."""


def split_into_stages(results: Sequence[Sql], dialect: Dialect) -> tuple[list[Stage], list[str]]:
    """Divide the expressions `results` into subqueries. Return them, and each result's SQL in `dialect`.

    An expression becomes a step (a named intermediate column) if it is used more than once or reaches
    `_MAX_EXPRESSION_DEPTH`.
    """
    sorted_values = sort_nodes_topologically(results)
    use_counts = Counter(chain(results, *[value.arguments for value in sorted_values]))
    stages: list[Stage] = []
    # For each value: its text at a use, its depth, the first stage that can use it, and its steps' indices.
    references: dict[Sql, tuple[str, int, int, list[int]]] = {}
    # For each step: the index of the stage that computes it, and of the last stage that references it.
    defining_stages: list[int] = []
    last_using_stages: list[int] = []
    for value in sorted_values:
        if not value.operands:
            references[value] = value.render(dialect), 0, 0, []
            continue
        texts, operand_depth, stage_index, step_indices = [], 0, 0, []
        for operand in value.operands:
            if not isinstance(operand, Sql):
                texts.append(format_literal(operand))
                continue
            text, depth, first_usable_stage, operand_step_indices = references[operand]
            texts.append(text)
            operand_depth, stage_index = max(operand_depth, depth), max(stage_index, first_usable_stage)
            step_indices += operand_step_indices
        text = value.render(dialect, *texts)
        if use_counts[value] == 1 and operand_depth + 1 < _MAX_EXPRESSION_DEPTH:
            references[value] = text, operand_depth + 1, stage_index, step_indices
            continue
        for step_index in step_indices:
            last_using_stages[step_index] = max(last_using_stages[step_index], stage_index)
        if stage_index == len(stages):
            stages.append(Stage())
        name = _format_step_name(len(defining_stages))
        stages[stage_index].steps.append(f"{text} AS {name}")
        references[value] = name, 0, stage_index + 1, [len(defining_stages)]
        defining_stages.append(stage_index)
        last_using_stages.append(stage_index)

    result_texts = []
    for result in results:
        text, _, _, step_indices = references[result]
        result_texts.append(text)
        for step_index in step_indices:
            last_using_stages[step_index] = len(stages)
    for step_index, (defining_stage, last_using_stage) in enumerate(
        zip(defining_stages, last_using_stages, strict=True)
    ):
        for stage in stages[defining_stage + 1 : last_using_stage]:
            stage.forwarded_names.append(_format_step_name(step_index))
    return stages, result_texts


def _format_step_name(step_index: int) -> str:
    """Return the name of the intermediate column at the zero-based `step_index`."""
    return f"{STEP_PREFIX}{step_index + 1}"
