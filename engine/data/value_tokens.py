"""Missing-value tokens and Unicode normalization."""

import re
import unicodedata

# BOM, zero-width space and bidirectional controls, which are common in text copied from web pages.
INVISIBLE_CHARACTERS = "\ufeff\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e"

# All tokens are lowercase.
MISSING_TOKENS = (
    *("na", "n/a", "n.a.", "n.a", "nan", "-nan", "nat", "<na>"),
    *("null", "none", "nil", "missing", "(null)", "\\n"),
    *("?", "??", "-", "--", "---", "–", "—", ".", "..", "...", "#n/a", "#na", "#nv", "#null!", "(blank)"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#wert!"),
)

# As in POSIX: 68 is 2068, and 69 is 1969.
CENTURY_PIVOT = 69
_MONTH_NAMES = (
    "jan january januar jänner janv janvier ene enero gen gennaio januari janeiro",
    "feb february februar févr février febrero febbraio februari fev fevereiro",
    "mar march mär mrz märz mars marzo mrt maart março",
    "apr april avr avril abr abril aprile",
    "may mai mayo mag maggio mei maio",
    "jun june juni juin junio giu giugno junho",
    "jul july juli juil juillet julio lug luglio julho",
    "aug august août ago agosto augustus",
    "sep sept september septembre septiembre set settembre setembro",
    "oct october okt oktober octobre octubre ott ottobre out outubro",
    "nov november novembre noviembre novembro",
    "dec december dez dezember déc décembre dic diciembre dicembre dezembro",
)
MONTH_BY_NAME = {name: month for month, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}
# CST, BST and IST are omitted because each denotes more than one zone.
ZONE_HOURS = {"est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
ZONE_HOURS |= {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}


def normalize_unicode(text: str) -> str:
    """Remove invisible characters from `text` and apply NFC normalization."""
    return unicodedata.normalize("NFC", re.sub(f"[{INVISIBLE_CHARACTERS}]", "", text))
