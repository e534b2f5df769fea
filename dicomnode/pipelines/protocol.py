"""The file of clinical goals that --goals names: one goal a line, as text or in a spreadsheet's columns."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dicomnode.dose.metrics import UNITS, Metric, amount
from dicomnode.errors import Refusal
from dicomnode.pipelines.goals import Goal
from dicomnode.pipelines.typed import NOT_DECODED, Row, excerpt, read_lines, rows_of, separator_of

LARGEST_BYTES = 2**20
MOST_GOALS = 1000
LONGEST_ROW = 2000
EXAMPLE = "Write a goal like 'Parotid_L Dmean < 26 Gy', and start other text with '#'."
RELATIONS = {
    **dict.fromkeys(["<=", "=<", "≤", "≦", "⩽"], "<="),
    **dict.fromkeys([">=", "=>", "≥", "≧", "⩾"], ">="),
    "<": "<",
    ">": ">",
}
ROLES = {
    "roi": {"roi", "roi name", "structure", "structure name", "structure id", "organ", "oar"},
    "aliases": {"alias", "aliases"},
    "metric": {"metric", "dvh metric", "parameter", "dvh parameter", "dvh objective"},
    "goal": {"goal", "clinical goal", "constraint", "objective"},
    "relation": {"relation", "operator", "comparison", "comparator"},
    "limit": {"limit", "value", "threshold", "evaluator"},
    "unit": {"unit", "units"},
}

# In these patterns a tab is the border of a cell.
_UNIT = "|".join(sorted(UNITS, key=len, reverse=True))
_WORD = "mean|min(?:imum)?|max(?:imum)?|median"
_RELATION = re.compile("|".join(RELATIONS))
_METRIC = re.compile(
    rf"(?:^|(?<=\s))(?:(?:d[ _]?)?(?:{_WORD})(?:[ _]?dose)?|(?:dc?|c?v)[ _]?[.,]?\d[\d.,]* ?(?:{_UNIT})?)"
    rf"(?: ?[\[(](?P<unit>{_UNIT})[\])])?$",
    re.IGNORECASE,
)
_LIMIT = re.compile(
    rf"\s*(?P<number>\d*[.,]?\d+|\d ?\d{{3}}(?:[.,]\d+)?)"
    rf"(?:\s?(?P<unit>{_UNIT})(?:\t(?P=unit))?)?(?:\s?#.*|\t(?P<rest>.*))?",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"#(?!\d|N/A|[A-Z/0]+[!?])")  # neither a row's number nor a spreadsheet's error
_SIGN_OF_A_GOAL = re.compile(
    rf"[<>≤≥≦≧⩽⩾]|(?<![a-z])(?:d_?)?(?:{_WORD})(?:dose)?(?![a-z])|\b(?:below|under|above|less|least|most|exceed|alara)\b"
    rf"|(?<![a-z])(?:dc?|c?v)_?(?:\d\d(?!\d)|\d[\d.,]* ?(?:{_UNIT}))",
    re.IGNORECASE,
)
_QUANTITY = re.compile(rf"\d\s?(?:{_UNIT})(?![a-z])", re.IGNORECASE)
_SCHEDULE = re.compile(r"\d ?(?:fx|fr|#)|gy ?(?:/|in) ?\d+$|\d ?x ?\d|^protocol|^prescription", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    columns: dict[str, int]  # by role
    titled: frozenset[int]
    unit: str  # in the limit's title


def read_goals(path: Path) -> list[Goal]:
    lines = read_lines(path, str(path), LARGEST_BYTES)
    goals: list[Goal] = []
    header = None
    for line, cells in rows_of(lines, separator_of(lines, ";\t,", _score) or ";", str(path)):
        text = " ".join(filter(None, cells))
        try:
            if len(text) > LONGEST_ROW:
                raise Refusal(f"It is longer than the limit of {LONGEST_ROW} characters. Give one goal a line.")
            if _score([inner] for cell in cells for inner in cell.split("\n")[1:] if _RELATION.search(inner)):
                raise Refusal("A cell or a quotation holds another goal on a later line. Give that a row of its own.")
            if found := _header(cells):
                header = found
            elif not _COMMENT.match(text) and (goals or header or not _is_title(text)):
                goals.append(_goal(cells, header))
        except Refusal as refusal:
            undecoded = " If it has a sign or letter beyond ASCII, save the file as CSV UTF-8."
            raise Refusal(
                f"Line {line} of {path}, {excerpt(text)}: {refusal}{undecoded * bool(NOT_DECODED.search(text))}"
            ) from refusal
        if len(goals) > MOST_GOALS:
            raise Refusal(f"{path} has more than the limit of {MOST_GOALS} goals. Give one protocol at a time.")
    if not goals:
        raise Refusal(f"{path} has no goals. {EXAMPLE}")
    return goals


def _score(rows: Iterable[Row]) -> int:
    """How many rows are a header or have a goal's parts. One with a wrong unit still shows the separator."""
    score = 0
    for cells in rows:
        try:
            if sum(map(len, cells)) <= LONGEST_ROW:
                score += bool(_header(cells) or _parts(_joined(cells)))
        except Refusal:
            continue
    return score


def _is_title(text: str) -> bool:
    """'Prostate 60 Gy in 20 fractions' is, but 'Cord 45 Gy' might be a goal."""
    return not _SIGN_OF_A_GOAL.search(text) and (not _QUANTITY.search(text) or bool(_SCHEDULE.search(text)))


def _header(cells: Row) -> Header | None:
    titles = [" ".join(re.findall(r"[a-z]+", re.sub(r"[\[(].*", "", cell.lower()))) for cell in cells]
    found = [(role, k) for k, title in enumerate(titles) for role, names in ROLES.items() if title in names]
    columns = dict(found)
    has_parts = "goal" in columns or {"roi", "metric"} <= columns.keys()
    if not has_parts or any(_RELATION.search(cell) or _QUANTITY.search(cell) for cell in cells):
        return None
    if _COMMENT.match(cells[0]) and (cells[0] != "#" or len(columns) == 1):
        return None
    if len(columns) < len(found) or {"metric", "goal", "limit"} <= columns.keys():
        raise Refusal("Two columns have titles of one meaning. Retitle one, or give each goal a row of its own.")
    if "goal" in columns:
        columns["limit" if "metric" in columns else "metric"] = columns.pop("goal")
    unit = re.search(r"[\[(] *(\S+?) *[\])]", cells[columns["limit"]].lower()) if "limit" in columns else None
    return Header(columns, frozenset(k for k, cell in enumerate(cells) if cell), UNITS.get(unit[1], "") if unit else "")


def _joined(cells: Iterable[str]) -> str:
    """A tab within a cell stays a border, as in text that is aligned with tabs."""
    return "\t".join(" ".join(part.split()) for cell in cells for part in cell.split("\t") if part.strip())


def _goal(cells: Row, header: Header | None) -> Goal:
    if header is None:
        return _from_parts(*_parts(_joined(cells)))
    cell, columns = defaultdict(str, enumerate(cells)), header.columns
    order = [columns[role] for role in ("metric", "relation", "limit", "unit") if role in columns]
    if not re.search(rf"(?:{_RELATION.pattern}).*\d", " ".join(cell[k] for k in order)):
        # Not every title is one of ours, so the columns count in their order.
        order = [k for k in range(order[0], len(cells)) if k not in (columns.get("roi"), columns.get("aliases"))]
    elif "unit" not in columns and cell[order[-1] + 1].casefold() in UNITS:
        order.append(order[-1] + 1)
    if "roi" not in columns:  # it is in the goal's cell, or under a title that is not ours
        before = cells[: order[0]] if order else cells
        order = [*(k for k, text in enumerate(before) if text), *order]
    elif not cell[columns["roi"]]:
        raise Refusal("It names no ROI. Repeat the name in every row, without merged cells.")
    names = [cell[columns.get("roi", -1)], *re.split("[,;]", cell[columns.get("aliases", -1)])]
    _check_rest(" ".join(text for k, text in enumerate(cells) if k not in header.titled and k not in order))
    parts = _parts(_joined(["|".join(filter(None, names)), *(cell[k] for k in order)]))
    if not parts[3]["unit"] and any(map(str.isdigit, cells[max(header.titled) + 1 :])):
        raise Refusal("It has more values than columns. Title every column, and with decimal commas, separate by ';'.")
    return _from_parts(*parts, header.unit)


def _parts(text: str) -> tuple[str, re.Match[str], str, re.Match[str]]:
    """The ROI, the metric, the relation and the limit."""
    text = re.sub(r"([<>]) (?==)", r"\1", text)
    relation = _RELATION.search(text)
    if relation is None:
        lost = " A file that is not UTF-8 turns ≤ and ≥ into = or ?." * bool(re.search(r"[=?]", text))
        raise Refusal(f"It has no <, <=, > or >=.{lost} {EXAMPLE}")
    before = text[: relation.start()].rstrip(" \t'")
    metric, limit = _METRIC.search(before), _LIMIT.fullmatch(text[relation.end() :])
    if metric is None:
        raise Refusal(f"It has no metric such as Dmean, D95%, D0.03cc or V20Gy before the {relation[0]}. {EXAMPLE}")
    if limit is None:
        raise Refusal(
            "Its limit is not one plain number in Gy, cGy, % or cc. Give one goal a line, and a '#' before remarks."
        )
    *leading, roi = before[: metric.start()].rstrip(" \t:").split("\t")
    if not roi:
        raise Refusal(f"It names no ROI. {EXAMPLE}")
    if not all(map(str.isdigit, leading)) or re.search(r"^\d*,|^#|;|,$", roi):
        raise Refusal("It is unclear which cell names the ROI. Add a header such as ROI;Metric;Relation;Limit;Unit.")
    return roi, metric, RELATIONS[relation[0]], limit


def _from_parts(roi: str, metric: re.Match[str], relation: str, limit: re.Match[str], titled_unit: str = "") -> Goal:
    if NOT_DECODED.search(roi):
        raise Refusal("The ROI's name is not in UTF-8 or UTF-16.")
    if re.match(r"(?i)d [a-z]", metric[0]) and metric.string[metric.start() - 1] != "\t":
        raise Refusal(
            "A lone D could end the ROI's name or start the metric. Write the metric as one word, like Dmean."
        )
    names = tuple(filter(None, (name.strip(" \"'“”„") for name in roi.split("|"))))
    if not names:
        raise Refusal(f"It names no ROI. {EXAMPLE}")
    rest = limit["rest"] or ""
    units = {UNITS.get(unit.casefold(), unit) for unit in (metric["unit"], limit["unit"] or titled_unit) if unit}
    if not limit["unit"] and rest[:1].isdigit():
        raise Refusal("A second number follows its limit. Put the unit next, and with decimal commas, separate by ';'.")
    if len(units) != 1:
        raise Refusal(f"Its limit has {'two units' if units else 'no unit'}. Give one of Gy, cGy, % and cc.")
    _check_rest(rest)
    parsed = Metric.parse(metric[0]).in_unit(units.pop())
    value = amount(limit["number"].replace(" ", ""), parsed.unit)
    if parsed.is_volume and parsed.unit == "%" and value > 100:
        raise Refusal("Its limit is more than the whole volume. Give at most 100%, or give it in cc.")
    return Goal(names, parsed, relation, value)


def _check_rest(text: str) -> None:
    if _RELATION.search(text.partition("#")[0]):
        raise Refusal("It may hold a second goal. Give that a line of its own, or start a remark with '#'.")
