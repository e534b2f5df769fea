"""The node's log, as text or as JSON lines. It names cases, jobs and peers, and never a patient."""

import logging
import traceback

from pythonjsonlogger.json import JsonFormatter
from sqlalchemy.exc import DBAPIError

TIME = "%Y-%m-%dT%H:%M:%S%z"


def cause_of(error: BaseException) -> str:
    """An error's own message may quote a value."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, DBAPIError) and error.orig:
        return f"the catalog's {getattr(error.orig, 'sqlite_errorname', type(error.orig).__name__)}"
    return type(error).__name__


def _without_values(record: logging.LogRecord) -> bool:
    """Libraries put datasets and rows into their messages, so of theirs only the place is kept."""
    if not record.name.startswith("dicomnode"):
        record.msg, record.args = f"{record.name} had a fault in {record.module}.{record.funcName}", ()
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_info, record.exc_text = None, "".join(traceback.format_tb(error.__traceback__)) + cause_of(error)
    return True


class _OnceAMinute(logging.Filter):
    """An outage must not fill the disk with one warning."""

    def __init__(self) -> None:
        super().__init__()
        self._minute, self._told = 0, set[tuple[str, str | None]]()

    def filter(self, record: logging.LogRecord) -> bool:
        if (minute := int(record.created // 60)) != self._minute:
            self._minute, self._told = minute, set()
        if record.levelno < logging.WARNING:
            return True
        is_new = (words := (record.getMessage(), record.exc_text)) not in self._told
        self._told.add(words)
        return is_new


def start_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_without_values)
    handler.addFilter(_OnceAMinute())
    if log_format == "json":
        names = {"asctime": "time", "levelname": "level", "name": "logger"}
        handler.setFormatter(JsonFormatter([*names, "message"], TIME, rename_fields=names))
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("dicomnode").setLevel(logging.INFO)
    logging.getLogger("pynetdicom").setLevel(logging.CRITICAL)  # we say ourselves what went wrong with an association
