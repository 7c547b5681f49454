"""Seeded fuzzing of formulas and model files. Each input must raise `EngineError` or pass every check.

python -m tests.support.feature_fuzzing formulas|models CASES [FIRST_SEED]
"""

import json
import random
import resource
import signal
import sys
import warnings
from collections import Counter
from functools import cache

import numpy as np

from engine.core.errors import EngineError
from engine.data.table import Table
from engine.estimators.tree.rules import TreeFormatter
from engine.export.graph.formulas import translate_formula
from engine.export.graph.nodes import Node
from engine.export.onnx.model import export_onnx
from engine.export.sql.dialects import DialectBuilder
from engine.export.sql.expressions import build_column
from engine.export.sql.lowering import lower_to_sql
from engine.export.sql.query import export_sql
from engine.export.sql.stages import split_into_stages
from engine.formulas.derived_columns import DerivedColumns
from engine.formulas.operations import FUNCTIONS
from engine.prediction.effects import compute_effects
from engine.prediction.predictor import Predictor
from tests.support.feature_tables import SPECS, WIND, generate_edge_case_data, get_predictor

CPU_SECONDS_PER_CASE = 5
MEMORY_LIMIT_BYTES = 2 * 2**30

TABLE = Table.from_arrays(generate_edge_case_data(26, seed=1, with_unseen_values=True))
_ATOMS = [
    *(
        "temp",
        "size",
        f"`{WIND}`",
        "shop",
        "when",
        "open",
        "true",
        "null",
        "pi",
        "0",
        "1",
        "2.5",
        "1e308",
        "1e-320",
    ),
    *("'s1'", "''", "'2024-01-01'", "'0001-01-01T00:00+23:59'", "'9999-12-31'", "'true'"),
]
_OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", ">=", "and", "or"]
_CORRUPTION_TOKENS = [
    *"()[],'\"`\\.:=*-\0\n#é²٣\ud800",
    "not ",
    " if ",
    " else ",
    " in ",
    "lambda",
    "1_0",
    "0x",
    "_0",
]
_EDGE_VALUES = [
    *(None, True, 0, 1, -1, 2, 50, 2**31, 10**30, 0.5, 1e308, -1e308, 5e-324, "", "x", "temp", "nan", "\0"),
    *(
        "(other)",
        "(missing)",
        "hour",
        "trend",
        "tree",
        "full",
        "datetime",
        "boolean",
        "category",
        "number",
        "log",
    ),
    *([], {}, [[]], [0], ["a", "a"], [-1e308, 1e308], [0, 5e-324], [0.5] * 500),
]


def generate_formula(rng):
    """Return a random formula, sometimes corrupted by inserted, deleted or repeated text."""

    def generate_expression(depth):
        """Return a random expression nested at most `depth` levels."""
        if depth == 0 or rng.random() < 0.25:
            return rng.choice(_ATOMS)
        operand_1, operand_2, operand_3 = (generate_expression(depth - 1) for _ in range(3))
        constants = ", ".join(rng.choices(_ATOMS[6:], k=rng.randint(1, 3)))
        function = rng.choice([*FUNCTIONS, "where", "coalesce", "is_missing"])
        return rng.choice(
            [
                f"({operand_1} {rng.choice(_OPERATORS)} {operand_2})",
                f"{function}({operand_1})",
                f"{rng.choice(['where', 'coalesce', 'min', 'clip'])}({operand_1}, {operand_2}, {operand_3})",
                f"({operand_1} if {operand_2} else {operand_3})",
                f"({operand_1} in [{constants}])",
                f"cut({operand_1}, [{constants}]{rng.choice(['', f', [{constants}, 7]'])})",
                f"{rng.choice(['-', '+', 'not '])}{operand_1}",
            ]
        )

    text = generate_expression(rng.randint(1, 3))
    for _ in range(rng.choice([0, 0, 0, 1, 3])):
        start_index = rng.randrange(len(text) + 1)
        end_index = start_index + rng.randrange(6)
        text = (
            text[:start_index]
            + rng.choice([rng.choice(_CORRUPTION_TOKENS), text[start_index:end_index]])
            * rng.choice([0, 1, 1, 90, 900])
            + text[end_index:]
        )
    return text


def check_formula(text):
    """Compile and evaluate the formula `text`, and translate it to SQL.

    Assert one non-infinite value per row of `TABLE`. An invalid formula raises `EngineError`.
    """
    derived_columns = DerivedColumns.from_texts({"z": text}, TABLE.get_schema().columns)
    derived_column = derived_columns.add_to_table(TABLE)["z"]
    assert derived_column.values.shape == (TABLE.row_count,)
    assert not np.isinf(derived_column.values).any()
    columns = {name: build_column(name) for name in TABLE.columns}
    input_nodes = {name: Node("input", parameter=name) for name in columns}
    graph = translate_formula(derived_columns.formulas["z"].root, input_nodes)
    split_into_stages(lower_to_sql([graph], columns, DialectBuilder("postgres")), "postgres")


@cache
def _export_model(name):
    """Return the model file of the predictor for `SPECS[name]`."""
    return get_predictor(name).to_json()


def generate_model_file(rng):
    """Return an exported model file with one byte corrupted, or with up to three JSON values mutated."""
    model_json = _export_model(rng.choice(list(SPECS)))
    if rng.random() < 0.05:
        byte_index = rng.randrange(len(model_json))
        return (
            model_json[:byte_index]
            + rng.choice([b"", b"\xff", b"[" * 9_999, b"NaN", b"9" * 5_000])
            + model_json[byte_index + 1 :]
        )
    document = json.loads(model_json)
    for _ in range(rng.choice([1, 1, 2, 3])):
        parent, key = _choose_json_location(rng, document)
        mutation_selector = rng.random()
        if mutation_selector < 0.15:
            del parent[key]
        elif mutation_selector < 0.25 and isinstance(parent, list):
            parent.extend(json.loads(json.dumps([parent[key]] * rng.choice([1, 300]))))
        else:
            source_parent, source_key = _choose_json_location(rng, document)
            parent[key] = json.loads(
                json.dumps(source_parent[source_key] if mutation_selector < 0.4 else rng.choice(_EDGE_VALUES))
            )
    return json.dumps(document)


def _choose_json_location(rng, document):
    """Return a random (container, key) pair in `document`, usually of a leaf value."""
    parent, key = document, rng.choice(["encoder"] * 4 + ["estimator", "outcome"])
    while isinstance(child := parent.get(key) if parent is document else parent[key], dict | list):
        if not child or (parent is not document and rng.random() < 0.12):
            break
        parent, key = child, rng.choice(list(child) if isinstance(child, dict) else range(len(child)))
    return parent, key


def check_model_file(text):
    """Import the model file `text`, and assert that it round-trips and that valid rows predict finite values.

    Also compute its effects and, for about a quarter of the files, its SQL and ONNX exports. An invalid file
    raises `EngineError`.
    """
    predictor = Predictor.from_json(text)
    assert Predictor.from_json(predictor.to_json()).to_json() == predictor.to_json()
    assert len(predictor.encoder.terms.names) == len(predictor.encoder.terms.display_order)
    compute_effects(predictor, point_count=3)
    if predictor.estimator.kind == "tree":
        TreeFormatter(predictor.estimator, predictor.encoder, predictor.target_encoding).build_view(3)
    predictions = predictor.predict(TABLE, explain=True, interval=0.9 if predictor.has_intervals else None)
    is_valid = np.ones(TABLE.row_count, bool)
    for error in predictions.errors:
        is_valid[error.row_indices] = False
    for values in (
        predictions.values,
        predictions.probabilities,
        predictions.intervals,
        predictions.contributions.values,
    ):
        assert values is None or np.isfinite(values[is_valid]).all()
    if len(text) % 4 == 0:  # the exports are slow, so only a quarter of the cases run them
        export_sql(predictor, "duckdb", "rows")
        export_onnx(predictor)


def _raise_timeout(*_):
    """Handle the CPU timer's signal by raising `TimeoutError`."""
    raise TimeoutError


def run_fuzzer(kind, case_count, first_seed=0):
    """Run `case_count` cases of `kind` ("formulas" or "models"), with seeds counted from `first_seed`.

    Return the counts of accepted, rejected and failed cases. This limits the process's memory and each case's
    CPU time, so run it in a separate process.
    """
    generate_case, check_case = {
        "formulas": (generate_formula, check_formula),
        "models": (generate_model_file, check_model_file),
    }[kind]
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.signal(signal.SIGPROF, _raise_timeout)
    outcomes = Counter(accepted=0, rejected=0, failed=0)
    for seed in range(first_seed, first_seed + case_count):
        fuzz_case = generate_case(random.Random(seed))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_CASE)
        try:
            with warnings.catch_warnings(action="error"):
                check_case(fuzz_case)
            outcomes["accepted"] += 1
        except EngineError as error:
            error.detail.encode()
            outcomes["rejected"] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(f"seed {seed}: {error!r}"[:200], file=sys.stderr)
        signal.setitimer(signal.ITIMER_PROF, 0)
    return outcomes


if __name__ == "__main__":
    print(json.dumps(run_fuzzer(sys.argv[1], *map(int, sys.argv[2:]))))
