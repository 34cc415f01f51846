"""What a spreadsheet does to a missing value or an id."""

import re
import unicodedata
from decimal import Decimal

from retifuse.images.scan import parse_patient

NO_VALUE = re.compile(r"|n/?a|nan|null|-?inf(inity)?|[-?]+|#(n/a|.*[!?])", re.IGNORECASE)
_SCIENTIFIC = re.compile(r"\d([.,](?P<digits>\d+))?e\+(?P<power>\d\d?)", re.IGNORECASE)


def patient_id(cell: str) -> str:
    """The id without the dress that a spreadsheet gives to numbers. Leading zeros stay."""
    text = unicodedata.normalize("NFKC", cell)
    if NO_VALUE.fullmatch(text) or not parse_patient(text):
        return ""
    if re.fullmatch(r"[1-9]\d{0,2}([ ,.']\d{3})+", text):
        return re.sub(r"\D", "", text)
    if _SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    return re.sub(r"^(\d+)\.0+$", r"\1", text)


def is_rounded(cell: str) -> bool:
    """Whether a long number has lost digits, as in 1.23E+15."""
    number = _SCIENTIFIC.fullmatch(cell)
    return bool(number and int(number["power"]) > max(10, len(number["digits"] or "")))
