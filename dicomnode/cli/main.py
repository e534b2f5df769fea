"""The entry point. Exit status: 0 done, 2 refused with one message, 1 for a fault of ours.

Each command imports what it alone needs, so that the others start without torch or the database.
"""

import signal
import sys
from typing import Annotated

import typer

from dicomnode import __version__
from dicomnode.cli import compute, dvh, examine, exchange, keep, learn, operate, run
from dicomnode.cli.terminal import printable
from dicomnode.dicom.header import silence_pydicom
from dicomnode.errors import Refusal

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    run.serve,
    run.demo,
    compute.synthesize,
    compute.accumulate,
    compute.register,
    dvh.dvh,
    examine.inspect,
    learn.train,
    learn.evaluate,
    operate.status,
    operate.release,
    operate.retry,
    operate.approve,
    operate.set_amplitude,
    operate.set_trace,
    operate.token,
    run.check_config,
    run.worker,
    exchange.echo,
    exchange.send,
    exchange.fetch,
    keep.audit,
    keep.backup,
    keep.restore,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """A DICOM node for radiotherapy: synthetic 4DCT, propagated structures and delivered dose.

    Research software, not a cleared medical device.
    """
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    silence_pydicom()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial folders are removed
    try:
        app(prog_name="dicomnode")
    except Refusal as refusal:
        print(f"dicomnode: {printable(str(refusal))}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        from sqlalchemy.exc import DatabaseError, OperationalError

        if not isinstance(error, DatabaseError) or type(error) not in (DatabaseError, OperationalError):
            raise
        cause = printable(str(error.orig).partition("\n")[0].rstrip("."))
        print(f"dicomnode: The catalog or the job queue cannot be used: {cause}. Check its disk.", file=sys.stderr)
        sys.exit(2)
