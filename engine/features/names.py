"""Generated names of levels and terms, kept distinct from each other and from user-defined names."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

INTERCEPT = "(intercept)"


def make_generated_level(name: str, user_levels: Container[str]) -> str:
    """Return `name`, wrapped in parentheses until it is not one of `user_levels`."""
    while name in user_levels:
        name = f"({name})"
    return name


def make_unique_names(names: Sequence[str], columns: Iterable[tuple[str, ...]]) -> list[str]:
    """Return `names` without duplicates, and without `INTERCEPT`. A name that is unique is unchanged.

    `columns` has the columns that each name depends on. A conflicting name of a single column is quoted in
    backticks, as in a formula. Any other duplicate is numbered from its second occurrence, as in `a=b #2`.
    """
    counts = Counter([INTERCEPT, *names])
    if len(counts) > len(names):
        return list(names)
    used_names = {INTERCEPT} | {name for name in names if counts[name] == 1}
    unique_names = []
    for name, name_columns in zip(names, columns, strict=True):
        unique_name = name
        if counts[name] > 1:
            unique_name = stem = f"`{name}`" if name_columns == (name,) else name
            occurrence = 1
            while unique_name in used_names:
                occurrence += 1
                unique_name = f"{stem} #{occurrence}"
            used_names.add(unique_name)
        unique_names.append(unique_name)
    return unique_names
