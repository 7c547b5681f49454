"""The formula parser. Python's `ast` receives only placeholders and operators, and nothing is executed."""

import ast
import math
import re
from dataclasses import dataclass
from typing import Literal

from engine.core.errors import EngineError

MAX_LENGTH = 4_000
MAX_DEPTH = 100

_KEYWORDS = ("and", "or", "not", "in", "if", "else")
_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<word>[^\W\d][\w.]*)
      | (?P<column>`(?:[^`]|``)*`)
      | (?P<text>"(?:[^"\\]|\\.|"")*"|'(?:[^'\\]|\\.|'')*')
      | (?P<operator>\*\*|//|[<>=!]=|[-+*/%^<>()\[\],])
      | (?P<invalid>\S)""",
    re.VERBOSE | re.DOTALL,
)
_HINTS = {
    "=": "Compare with ==.",
    "&": "Write `and`.",
    "|": "Write `or`.",
    "!": "Write `not`.",
    "~": "Write `not`.",
    **dict.fromkeys("`'\"", "Close the quote."),
}
_BACKTICK_HINT = "Put a column name with spaces or symbols in backticks, like `unit price`."


@dataclass(frozen=True)
class Atom:
    """An operand token. A `word` is a bare column, function or constant name; a `column` has backticks."""

    kind: Literal["number", "word", "column", "text"]
    text: str


@dataclass(frozen=True)
class ParsedFormula:
    """A formula's untyped syntax tree, whose names are placeholders for `atoms`."""

    tree: ast.expr
    atoms: dict[str, Atom]  # by placeholder name

    def list_operands(self) -> list[Atom]:
        """Return the formula's column, constant and literal tokens, excluding function names."""
        function_nodes = {node.func for node in ast.walk(self.tree) if isinstance(node, ast.Call)}
        leaves = (
            node for node in ast.walk(self.tree) if isinstance(node, ast.Name) and node not in function_nodes
        )
        return [self.atoms[leaf.id] for leaf in leaves]


def make_formula_error(location: str, reason: str) -> EngineError:
    """Return an `invalid_formula` error with `reason`, prefixed by the formula's `location`."""
    return EngineError("invalid_formula", f"{location}: {reason}")


def parse_formula(text: str, location: str) -> ParsedFormula:
    """Tokenise and parse `text`. Raise `invalid_formula` if it is malformed, too long or too deep.

    `location` prefixes the error message.
    """
    if len(text) > MAX_LENGTH:
        reason = f"the formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}."
        raise make_formula_error(location, f"{reason} Split it into several derived columns.")
    atoms: dict[str, Atom] = {}
    source = " ".join(_translate_token(token, atoms, location) for token in _TOKEN.finditer(text))
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        if isinstance(error, SyntaxError) and "too many nested" not in error.msg:
            raise make_formula_error(
                location, f"{text[:200]!r} is not a valid formula. {_BACKTICK_HINT}"
            ) from None
        raise make_depth_error(location) from None
    return ParsedFormula(tree, atoms)


def make_depth_error(location: str) -> EngineError:
    """Return the `invalid_formula` error for nesting deeper than `MAX_DEPTH`."""
    return make_formula_error(
        location,
        f"the formula nests more than {MAX_DEPTH} levels deep. Split it into several derived columns.",
    )


def _translate_token(token: re.Match[str], atoms: dict[str, Atom], location: str) -> str:
    """Return the Python source for `token`. An operand is added to `atoms` and becomes a placeholder.

    Raise `invalid_formula`, prefixed by `location`, for an invalid character or a number that overflows.
    """
    text = token.group()
    match token.lastgroup:
        case "invalid":
            hint = _HINTS.get(text, _BACKTICK_HINT)
            raise make_formula_error(
                location, f"unexpected character {text!r} at position {token.start() + 1}. {hint}"
            )
        case "operator":
            return "**" if text == "^" else text
        case "word" if text.lower() in _KEYWORDS:
            return text.lower()
        case "word":
            atom = Atom("word", text)
        case "column":
            atom = Atom("column", text[1:-1].replace("``", "`"))
        case "text":
            quote = text[0]
            escape = rf"\\([\\'\"])|{quote}({quote})"
            atom = Atom("text", re.sub(escape, lambda match: match[1] or match[2], text[1:-1]))
        case _:
            if not math.isfinite(float(text)):
                raise make_formula_error(location, f"the number {text[:20]} is too large.")
            atom = Atom("number", text)
    name = f"_{len(atoms)}"
    atoms[name] = atom
    return name
