"""The words for false and true, shared by the table reader and the choice of the positive class."""

# Each pair is (false, true), in lowercase.
BOOLEAN_PAIRS = (
    *(("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y")),
    *(("falsch", "wahr"), ("nein", "ja"), ("nee", "ja"), ("onwaar", "waar")),
    *(("faux", "vrai"), ("non", "oui")),
    *(("falso", "verdadero"), ("falso", "vero"), ("no", "sí"), ("no", "si"), ("no", "sì"), ("não", "sim")),
)
BOOLEAN_VALUES = {word: float(value) for pair in BOOLEAN_PAIRS for value, word in enumerate(pair)}
