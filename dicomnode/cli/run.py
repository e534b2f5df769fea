"""The commands that run a node."""

import os
import signal
import tempfile
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_notes, print_table, progress_bar
from dicomnode.node.config import Config, load_config
from dicomnode.pipelines.process import tune_for_serving
from dicomnode.pipelines.settings import Settings
from dicomnode.pipelines.staging import staged


def serve(
    config: options.ConfigFile = None,
    port: Annotated[int | None, Option(help="Default: 11112.")] = None,
    data_dir: options.DataDir = None,
    send_to: Annotated[
        list[str] | None, Option(metavar="AET@HOST:PORT", help="A destination for results. Repeatable.")
    ] = None,
    quiet_seconds: Annotated[
        float | None,
        Option(help="How long nothing must arrive for a patient before work starts. Default: 30."),
    ] = None,
    web_port: Annotated[int | None, Option(help="Of the web page. Default: 8112, or else a free one.")] = None,
) -> None:
    """Run the node until SIGTERM or Ctrl-C.

    With no options it is DICOMNODE on 127.0.0.1:11112, and keeps results until a destination is set. Its web
    page is at http://127.0.0.1:8112, and `dicomnode token` prints the login.

    Example: dicomnode serve --send-to ORTHANC@127.0.0.1:4242
    """
    from dicomnode.node.daemon import running

    configuration = load_config(config, send_to, web_port, port=port, data_dir=data_dir, quiet_seconds=quiet_seconds)
    with running(configuration, stop := _as_a_service(configuration)):
        while not stop.wait(1):
            pass


def worker(config: options.ConfigFile = None, data_dir: options.DataDir = None) -> None:
    """Compute for a node that has a PostgreSQL database, until SIGTERM or Ctrl-C.

    Start one for each GPU: it takes the first that is free. On a machine without any, it uses the CPU.

    Example: dicomnode worker --config dicomnode.toml
    """
    from dicomnode.node.daemon import working

    configuration = load_config(config, data_dir=data_dir)
    with working(configuration, stop := _as_a_service(configuration)):
        while not stop.wait(1):
            pass


def check_config(
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="The same as --config.")] = None,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
    json: options.Json = False,
) -> None:
    """Check a configuration and the files that it names, and say what the node would do. It calls no other system.

    Example: dicomnode check-config --config dicomnode.toml
    """
    from dicomnode.node.checks import check_files, check_models_and_folder, described, remarks

    configuration = load_config(file or config, data_dir=data_dir)
    check_files(configuration)
    check_models_and_folder(configuration)
    rows, notes = list(described(configuration)), remarks(configuration)
    if json:
        print_json({"settings": [{"subject": subject, "value": value} for subject, value in rows], "notes": notes})
        return
    print_table(["Subject", "Value"], rows)
    print_notes(notes)
    print("The configuration is valid. `dicomnode echo` calls its destinations and sources.")


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder. Default: a temporary one.")] = None,
    device: options.OnDevice = "auto",
    seed: options.Seed = 0,
) -> None:
    """Send a phantom's course through a live node and collect the results.

    Example: dicomnode demo --out demo
    """
    from dicomnode.node.demo import run_demo

    out = (out or Path(tempfile.mkdtemp(prefix="dicomnode-demo-"))).resolve()
    with staged(out) as folder, progress_bar() as progress:
        run_demo(folder, Settings.checked(device=device, seed=seed), progress)
    print(f"The node sent back {len(list((out / 'dicom').rglob('*.dcm')))} DICOM objects: {out / 'dicom'}")
    print(f"Report on the 4DCT: {out / '4dct_report.html'}")
    print(f"Report on the delivered dose: {out / 'report.html'}")


def _as_a_service(config: Config) -> threading.Event:
    """Returns what SIGTERM and Ctrl-C set."""
    from dicomnode.node.logs import start_logging

    os.umask(0o077)
    tune_for_serving()
    start_logging(config.log_format)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    return stop
