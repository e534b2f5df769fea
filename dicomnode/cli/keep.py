"""The commands that look after what a node has stored."""

import json as json_module
import os
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dicomnode.cli import options
from dicomnode.cli.terminal import printable
from dicomnode.errors import Refusal
from dicomnode.node.config import load_config


def audit(
    patient: Annotated[str | None, Option(metavar="PATIENT_ID", help="Only this patient's events.")] = None,
    since: Annotated[datetime | None, Option(help="From this day or time on, in this machine's time zone.")] = None,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
    json: Annotated[bool, Option("--json", help="One JSON object a line.")] = False,
) -> None:
    """List what came from whom, what ran, what went where, and what people asked for.

    Example: dicomnode audit --patient 123456 --since 2026-03-01
    """
    from dicomnode.node.audit import trail

    for event in trail(
        options.node_at(config, data_dir)[1], patient, since.timestamp() if since and since.year > 1970 else 0
    ):
        head = " ".join(str(event[key]) for key in ("time", "action", "party"))
        rest = [f"{key}={json_module.dumps(value, ensure_ascii=False)}" for key, value in [*event.items()][3:] if value]
        print(json_module.dumps(event) if json else printable(" ".join([head, *rest])))


def backup(
    out: Annotated[Path, Argument(metavar="DIR", help="A new folder.")],
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Copy the catalog, the objects and the results. The node may be running.

    Example: dicomnode backup /mnt/backup/dicomnode-monday --config dicomnode.toml
    """
    from dicomnode.node.backup import back_up

    os.umask(0o077)
    count, damaged = back_up(options.node_at(config, data_dir)[1], out)
    print(f"Backed up {count} files to {out}.")
    _tell_of(damaged, "The backup is made", "Check the disk, and keep the older backups.")


def restore(
    source: Annotated[Path, Argument(metavar="DIR", help="A folder that `backup` wrote.")],
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Fill an empty data folder, and an empty database if one is configured, from a backup.

    Example: dicomnode restore /mnt/backup/dicomnode-monday --config dicomnode.toml
    """
    from dicomnode.node.backup import restore_from

    os.umask(0o077)
    configuration = load_config(config, data_dir=data_dir)
    count, damaged = restore_from(source, configuration.folder, configuration.database)
    print(f"Restored {count} files to {configuration.folder}. Start the node as the same user.")
    _tell_of(damaged, "The restore is done", "Send those objects again, or take them from an older backup.")


def _tell_of(damaged: list[str], done: str, remedy: str) -> None:
    if damaged:
        raise Refusal(
            f"{done}, but {len(damaged)} of the objects' files were gone or damaged in the data folder. The backup's "
            f"backup.json lists them. {remedy}"
        )
