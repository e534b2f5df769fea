"""TOML as people type it: the slips that are harmless are mended, and the others are named."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from dicomnode.errors import Refusal
from dicomnode.pipelines.typed import excerpt, read_bytes

LARGEST_BYTES = 2**20
BACKSLASH = "In double quotes a backslash starts an escape. Write paths with '/', and other text in 'single quotes'."
BELOW_A_TABLE = "A key belongs to the last [table] above it, so the node's own keys go before the first."
SLIPS = {  # in the line at which the parser stopped; the first that is found counts
    r"[\u2018-\u201f«»]": 'It has curly quotes. Type straight ones, as in "PACS", in a plain text editor.',
    r"[\xa0\u2000-\u200b\u202f\ufeff]": "It has an invisible character, such as a no-break space. Type it again.",
    r'"[^"]*\\': BACKSLASH,
    r"^\s*(;|//)": "Start a comment with #.",
    r"=\s*[-+]?\d+,\d": "Write numbers with a decimal point and without thousands marks, as in 2.5.",
    r"=\s*(True|TRUE|False|FALSE|(?i:yes|no|on|off))\s*($|[,}])": "Write true or false, in lower case.",
    r"=\s*0\d+\s*$": "Write the number without leading zeros.",
    r"=\s*[\d.]+ *[a-zA-Z]{1,7}\s*$": "Write a number without its unit, and text in quotes.",
    r"=\s*$": "Give a value, or delete the line to get the default.",
    r"""=\s*["'].*["']\s*,\s*["'][^\]}]*$""": 'Put a list in brackets, as in ["A", "B"].',
    r"=\s*\[?\s*(?!true|false)([^\W\d]|[~/*.]|\d+\.\d+\.)": 'Put text and addresses in quotes, as in "PACS".',
    r"^[^=\[\]]*$": "Write key = value, and start other text with #.",
    r"(^|[{,])\s*[\w*]+[ *][\w *]*\w\s*=|\*\s*=": 'Put a key with spaces or * in quotes, as in "Spinal Cord" = 2.',
}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = read_bytes(path, str(path), LARGEST_BYTES).decode("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Refusal(f"Line {line} of {path} is not in UTF-8, which TOML requires. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise Refusal(_syntax_fault(path, text, str(error))) from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} has a number too long, or brackets too deep, for TOML. Check the file.") from error


def _syntax_fault(path: Path, text: str, fault: str) -> str:
    lines = text.rstrip().split("\n")
    found = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", fault)
    number = min(int(found[1]), len(lines)) if found and found[1] else len(lines)
    cause, line = fault[: found.start()] if found else fault, lines[number - 1][:300].partition(" #")[0]
    line = re.sub(r"(?<=://).*@|(?<=password=)\w+", "", line)  # a login is not for the log
    if "\0" in text or re.search(r"\r(?!\n)", text):
        remedy = "Save it as UTF-8, with the line endings of Windows or Unix."
    elif cause.startswith("Cannot") and line.lstrip().startswith("["):
        remedy = "Start each entry of a list with double brackets, as in [[destinations]], and give other tables once."
    elif cause.startswith(("Cannot", "Duplicate")):
        remedy = f"The key is given twice. {BELOW_A_TABLE}"
    else:
        remedies = (remedy for slip, remedy in SLIPS.items() if re.search(slip, line))
        remedy = next(remedies, "Check the quotes, commas and brackets there and in the line before.")
    return f"Line {number} of {path}, {excerpt(line)}, is not valid TOML ({cause[:80]}). {remedy}"


def nearest(word: str, known: Iterable[str]) -> str:
    """A suggestion to follow a sentence that lacks its full stop."""
    spelt = {name.lower(): name for name in known}
    return "".join(f". The nearest is {spelt[name]}" for name in get_close_matches(word[:80].lower(), spelt, 1, 0.7))


def tidied(values: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """With keys and choices in lower case, and each value of the kind that the model wants.

    Left to itself, pydantic takes true for 1, and 0 for the address 0.0.0.0.
    """
    homes: dict[str, list[str]] = {}
    for key, table in _keys(model, ""):
        homes.setdefault(key, []).append(table)
    return _tidied(values, model, "", homes)


def _keys(model: type[BaseModel], table: str) -> Iterator[tuple[str, str]]:
    for key, field in model.model_fields.items():
        yield key, f"below {table}" if table else "at the top, before the first [table]"
        kind, name = _bare(field.annotation), f"{table.strip('[]')}.{key}".lstrip(".")
        if _is_table(kind):
            yield from _keys(kind, f"[{name}]")
        elif get_origin(kind) is tuple and _is_table(get_args(kind)[0]):
            yield from _keys(get_args(kind)[0], f"[[{name}]]")


def _bare(kind: Any) -> Any:
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    return kind


def _is_table(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def _tidied(value: Any, kind: Any, where: str, homes: dict[str, list[str]]) -> Any:
    kind = _bare(kind)
    if get_origin(kind) is tuple:
        item = get_args(kind)[0]
        if _is_table(item) and isinstance(value, dict):
            value = [value]  # [destinations] for [[destinations]]
        if not isinstance(value, list) or (_is_table(item) and not all(isinstance(one, dict) for one in value)):
            form = (
                f"Start each entry with [[{where}]]. {BELOW_A_TABLE}" if _is_table(item) else 'Write it as ["A", "B"].'
            )
            raise Refusal(f"{where} must be a list. {form}")
        return [_tidied(one, item, f"{where} #{k}", homes) for k, one in enumerate(value, 1)]
    if not _is_table(kind) and get_origin(kind) is not dict:
        return _single(value, kind, where)
    if not isinstance(value, dict):
        raise Refusal(f"{where} must be one table. Write it as {{ key = value }}, or with single [brackets].")
    found = {}
    for typed, one in value.items():
        key = typed.lower().replace("-", "_")
        place = f"{where}.{typed if typed.isidentifier() and len(typed) < 40 else excerpt(typed)}".lstrip(".")
        is_known = _is_table(kind) and key in kind.model_fields
        if not is_known and (key if _is_table(kind) else typed) in homes:
            raise Refusal(f"{place} is in the wrong table. It belongs {' or '.join(homes[key])}.")
        if not _is_table(kind):  # the keys are the user's own names
            found[_single(typed, str, place)] = _tidied(one, get_args(kind)[1], place, homes)
        elif not is_known:
            hint = nearest(key, kind.model_fields) or nearest(key, homes) or f". Use {', '.join(kind.model_fields)}"
            raise Refusal(f"{place} is not a known key{hint}.")
        elif key in found:
            raise Refusal(f"{place} is given in two spellings. Write it as {key} throughout.")
        else:
            found[key] = _tidied(one, kind.model_fields[key].annotation, place, homes)
    return found


def _single(value: Any, kind: Any, where: str) -> Any:
    if kind is bool:
        return value
    if kind in (int, float):
        if isinstance(value, bool) or (isinstance(value, str) and not re.fullmatch(r" *[-+]?[\d.]+ *", value)):
            raise Refusal(f"{where} must be a number. Write it without quotes or a unit, and with a decimal point.")
        return value
    if not isinstance(value, str):
        raise Refusal(f"{where} must be one piece of text. Put it in quotes.")
    if re.search(r"[\x00-\x1f]", value):
        raise Refusal(f"{where} holds a tab, a line break or the like. {BACKSLASH}")
    return value.strip().lower() if get_origin(kind) is Literal else value
