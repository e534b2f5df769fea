"""The web page's logins: a file for each in the data folder, named for its holder, with the token in it."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from dicomnode.errors import Refusal
from dicomnode.pipelines.staging import write_whole

FIRST = "admin"
SHORTEST = 32


def token_of(folder: Path, name: str, renew: bool = False) -> tuple[str, bool]:
    """With whether it is new."""
    path = _path(folder, name)
    if is_new := renew or not _read(path):
        write_whole(path, f"{secrets.token_urlsafe(32)}\n".encode())
        path.chmod(0o600)
        for made in (path.parent, path) if os.geteuid() == 0 else ():  # the node must be able to read it
            os.chown(made, folder.stat().st_uid, -1)
    return _read(path).decode(), is_new


def make_the_first(folder: Path) -> None:
    """Once: a token that was revoked does not come back."""
    if not (folder / "tokens").exists():
        token_of(folder, FIRST)


def revoke(folder: Path, name: str) -> None:
    try:
        _path(folder, name).unlink()
    except FileNotFoundError:
        raise Refusal(f"There is no token of '{name}', only of: {', '.join(holders(folder)) or 'nobody'}.") from None


def holders(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("tokens/[!.]*"))


def holder_of(folder: Path, token: str) -> str | None:
    """The files are read each time, so that a revocation holds at once."""
    given = token.strip().encode(errors="replace")
    known = ((name, _read(folder / "tokens" / name)) for name in holders(folder))
    return next((name for name, own in known if own and secrets.compare_digest(own, given)), None)


def _read(path: Path) -> bytes:
    with suppress(OSError):
        if len(token := path.read_bytes().strip()) >= SHORTEST:
            return token
    return b""


def _path(folder: Path, name: str) -> Path:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise Refusal("A token's name has up to 64 letters, digits and . @ - _, and starts with a letter or digit.")
    return folder / "tokens" / name
