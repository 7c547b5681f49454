"""Translation of an encoder's derived columns and variables to the expression graph."""

from collections.abc import Mapping

from engine.export.graph.formulas import translate_date_part, translate_formula
from engine.export.graph.nodes import Node, build_case, build_index, build_node
from engine.features.encoder import Encoder, VariableValues
from engine.features.variables import Variable


def translate_columns(encoder: Encoder) -> dict[str, Node]:
    """Return the node of each input and derived column of `encoder`, by name."""
    columns = {model_input.name: Node("input", parameter=model_input.name) for model_input in encoder.inputs}
    for name, formula in encoder.derivations.formulas.items():
        value = translate_formula(formula.root, columns)
        columns[name] = build_node("finite", value) if formula.type == "number" else value
    return columns


def translate_variables(encoder: Encoder, columns: Mapping[str, Node]) -> VariableValues:
    """Build the numeric variables, missing indicators and level indices of `encoder` from `columns`.

    Missing numbers are imputed unless the encoding is ordinal.
    """
    type_by_column = {model_input.name: model_input.type for model_input in encoder.inputs}
    type_by_column |= {name: formula.type for name, formula in encoder.derivations.formulas.items()}

    def read_variable(variable: Variable) -> Node:
        """Return the graph node of the column of `variable`, or of its date part if it has one."""
        column = columns[variable.column]
        return translate_date_part(variable.part, column) if variable.part else column

    level_indices = [
        build_index(
            read_variable(category),
            category.get_index_by_value(type_by_column[category.column]),
            category.missing_index,
            len(category.levels),
        )
        for category in encoder.categories
    ]
    raw_numbers = [(variable, read_variable(variable)) for variable in encoder.numbers]
    if encoder.is_ordinal:
        return VariableValues([value for _, value in raw_numbers], [], level_indices)
    missing_indicators = [
        build_case((build_node("is_missing", value), 1.0), otherwise=0.0)
        for variable, value in raw_numbers
        if variable.has_missing_indicator
    ]
    numbers = [build_node("coalesce", value, variable.fill) for variable, value in raw_numbers]
    return VariableValues(numbers, missing_indicators, level_indices)
