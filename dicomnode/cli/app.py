"""All the commands. Each imports what it alone needs, so that the others start without torch or the database."""

from typing import Annotated

import typer

from dicomnode import __version__
from dicomnode.cli import compute, dvh, examine, exchange, keep, learn, operate, run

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
