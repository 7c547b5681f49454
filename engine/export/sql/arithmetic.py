"""SQL arithmetic that is NULL where the result is undefined or overflows, and never raises an error."""

from engine.export.sql.dialects import DialectBuilder
from engine.export.sql.expressions import (
    Sql,
    build_binary,
    build_call,
    build_case,
    build_chain,
    build_not,
)

# exp(_MAX_EXPONENT) is the largest double. Databases raise an error on overflow, and Postgres on underflow.
_MAX_EXPONENT = 709.782712893384
_MIN_EXPONENT = -700.0
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-307, 1.79e308


def build_exp(value: Sql) -> Sql:
    """Build exp(`value`) without range errors: 0 below `_MIN_EXPONENT`, and NULL above `_MAX_EXPONENT`."""
    bounded_value = build_case(
        (build_binary("<", value, _MIN_EXPONENT), _MIN_EXPONENT),
        (build_binary("<=", value, _MAX_EXPONENT), value),
    )
    return build_call("EXP", bounded_value) * build_case(
        (build_binary("<", value, _MIN_EXPONENT), 0.0), otherwise=1.0
    )


def build_log(value: Sql) -> Sql:
    """Build the natural logarithm of `value`, with NULL unless `value` is positive."""
    return build_call("LN", _nullify_non_positive(value))


def nullify_infinite(value: Sql) -> Sql:
    """Build SQL that is `value` if it is finite, and NULL otherwise."""
    return build_case((build_binary("<=", build_call("ABS", value), _MAX_MAGNITUDE), value))


def build_checked_product(
    operator: str, left_operand: Sql, right_operand: Sql, builder: DialectBuilder
) -> Sql:
    """Build `left_operand` * or / `right_operand`, according to `operator`, in the dialect of `builder`.

    The SQL raises no range error: it is NULL on overflow or division by zero, and 0 on underflow.
    """
    magnitude, factor = (
        build_call("ABS", left_operand),
        build_call("ABS", build_call("NULLIF", right_operand, 0)),
    )
    factor_at_least_one, factor_at_most_one = (
        builder.build_maximum(factor, 1.0),
        builder.build_minimum(factor, 1.0),
    )
    if operator == "*":
        min_magnitude, max_magnitude = (
            _MIN_MAGNITUDE / factor_at_most_one,
            _MAX_MAGNITUDE / factor_at_least_one,
        )
    else:
        min_magnitude, max_magnitude = (
            factor_at_least_one * _MIN_MAGNITUDE,
            factor_at_most_one * _MAX_MAGNITUDE,
        )
    bounded_left = build_case(
        (build_binary(">", magnitude, max_magnitude), None),
        (build_binary("<", magnitude, min_magnitude), 0.0),
        otherwise=left_operand,
    )
    return bounded_left * right_operand if operator == "*" else build_division(bounded_left, right_operand)


def _nullify_non_positive(value: Sql) -> Sql:
    """Build SQL that is `value` if it is positive, and NULL otherwise."""
    return build_case((build_binary(">", value, 0), value))


def build_log1p(value: Sql) -> Sql:
    """Build log(1 + x) for x = `value` as log(u)·x / (u − 1), which cancels the rounding of u = 1 + x."""
    rounded_sum = value + 1.0
    return build_case(
        (build_binary("=", rounded_sum, 1), value),
        otherwise=build_log(rounded_sum) * build_division(value, rounded_sum - 1.0),
    )


def build_power(base: Sql, exponent: Sql) -> Sql:
    """Build `base ** exponent` without range errors: 0 on underflow, NULL on overflow or if undefined."""
    log_magnitude = build_log(build_call("ABS", base)) * exponent
    is_real = build_binary(
        "OR", build_binary(">", base, 0), build_binary("=", exponent, build_call("FLOOR", exponent))
    )
    safe_base = build_case(
        (build_chain("AND", [build_binary("=", base, 0), build_binary(">=", exponent, 0)]), base),
        (build_not(is_real), None),
        (
            build_binary("<", log_magnitude, _MIN_EXPONENT),
            build_case((build_binary(">", exponent, 0), 0.0), otherwise=1.0),
        ),
        (build_binary("<=", log_magnitude, _MAX_EXPONENT), base),
    )
    return build_call("POWER", safe_base, exponent) * build_case(
        (build_binary("<", log_magnitude, _MIN_EXPONENT), 0.0), otherwise=1.0
    )


def build_log10(value: Sql) -> Sql:
    """Build the decimal logarithm of `value`, with NULL unless `value` is positive."""
    return build_call("LOG10", _nullify_non_positive(value))


def build_sqrt(value: Sql) -> Sql:
    """Build the square root of `value`, with NULL if `value` is negative."""
    return build_call("SQRT", build_case((build_binary(">=", value, 0), value)))


def build_division(dividend: Sql, divisor: Sql) -> Sql:
    """Build `dividend / divisor`, with NULL for division by zero."""
    return dividend / build_call("NULLIF", divisor, 0)
