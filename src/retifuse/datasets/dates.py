"""A table's dates, however they are written. The order of day and month is never guessed."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import date, timedelta

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_TIME = re.compile(r"[t ,]+\d{1,2}:\d\d.*")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_ORDERS = ("dmy", "mdy", "ymd")


class UnclearDateError(ValueError):
    def __init__(self, cell: str, cause: str) -> None:
        super().__init__(f"the date {cell!r} {cause}")
        self.cell = cell


def parse_dates(cells: Collection[str], heading: str = "") -> dict[str, str]:
    """Convert each cell to YYYYMMDD. One order, which the heading may state, must fit them all."""
    stated = "".join(re.findall(r"([dmy])\1", "".join(re.findall(r"\(.*\)", heading.casefold()))))
    stated = "".join(dict.fromkeys(stated))
    orders = [stated] if stated in _ORDERS else _ORDERS
    readings = [{cell: _parse(cell, order) for cell in cells} for order in orders]
    best = max(readings, key=lambda reading: sum(map(bool, reading.values())))
    for cell in cells:
        if not best[cell]:
            raise UnclearDateError(cell, "is not a valid day, or is not written like the others")
    for other in (reading for reading in readings if all(reading.values())):
        for cell in (cell for cell in cells if other[cell] != best[cell]):
            raise UnclearDateError(cell, "does not show which part is the day")
    return best


def _parse(cell: str, order: str) -> str:
    """Return YYYYMMDD, or an empty string. `order` applies only if the cell is ambiguous."""
    text = _WEEKDAY.sub("", _TIME.sub("", cell.casefold()))
    if serial := re.fullmatch(r"(\d{5})([.,]\d+)?", text):
        return f"{_SPREADSHEET_EPOCH + timedelta(int(serial[1])):%Y%m%d}"
    if compact := re.fullmatch(r"((?:19|20)\d\d)([01]\d)(\d\d)(t?\d{6})?(\.\d+)?", text):
        text = "-".join(compact.groups()[:3])
    parts = re.findall(r"\d+|[a-z]{3,}", text)
    if len(parts) != 3:
        return ""
    if len(parts[0]) == 4 and parts[0].isdigit():
        order = "ymd"
    elif parts[0].isalpha() or parts[1].isalpha():
        order = "mdy" if parts[0].isalpha() else "dmy"
    elif order == "ymd" and "-" not in text:  # as 15/01/24
        return ""
    year, month, day = (parts[order.index(part)] for part in "ymd")
    with suppress(ValueError, OverflowError):
        century = 0 if len(year) > 2 else 2000 if int(year) < 69 else 1900
        number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
        if 1900 <= (found := date(century + int(year), number, int(day))).year < 2100:
            return f"{found:%Y%m%d}"
    return ""
