"""The commands that run and operate a node."""

import logging
import os
import signal
import tempfile
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_table, progress_bar
from dicomnode.errors import Refusal
from dicomnode.node import operations
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import load_config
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
) -> None:
    """Run the node until SIGTERM or Ctrl-C.

    With no options it is DICOMNODE on 127.0.0.1:11112, and keeps results until a destination is set.

    Example: dicomnode serve --send-to ORTHANC@127.0.0.1:4242
    """
    from dicomnode.node.daemon import running

    configuration = load_config(config, send_to, port=port, data_dir=data_dir, quiet_seconds=quiet_seconds)
    os.umask(0o077)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("dicomnode").setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    with running(configuration):
        while not stop.wait(1):
            pass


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


def status(config: options.ConfigFile = None, data_dir: options.DataDir = None, json: options.Json = False) -> None:
    """List a node's cases, with the reason for each that is held.

    Example: dicomnode status --config dicomnode.toml
    """
    found = operations.status(_catalog(config, data_dir))
    if json:
        print_json(found)
        return
    keys = "id", "patient_id", "pipeline", "subject", "state"
    rows = [[*map(case.get, keys), f"{case['reason']} {case['result'] or ''}".strip()] for case in found["cases"]]
    print_table(["Case", "Patient ID", "Pipeline", "Of", "State", "Reason or result"], rows)
    print(f"{found['instances']} objects received.")


def release(
    case: options.CaseId,
    fractions: options.Fractions = None,
    delivered: options.Delivered = None,
    diaphragm_mm: options.Diaphragm = None,
    input_state: options.State = None,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="UID", help="An object or series to leave out; its files stay. Repeatable."),
    ] = None,
    include: Annotated[list[str] | None, Option(metavar="UID", help="Undoes --exclude. Repeatable.")] = None,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Give a case what it lacks or, with no option, accept what it is held for.

    Example: dicomnode release 3f9a1c27b0de --fractions 35
    """
    values = {
        "fractions": fractions,
        "delivered": delivered,
        "diaphragm_mm": diaphragm_mm,
        "input_state": input_state,
    }
    operations.release(_catalog(config, data_dir), case, exclude or [], include or [], **values)
    print(f"The node will look at case {case} again.")


def set_amplitude(
    patient_id: Annotated[str, Argument(metavar="PATIENT_ID", help="Exactly as in their DICOM objects.")],
    diaphragm_mm: Annotated[float | None, Option(help="The dome's excursion from exhale to inhale.")] = None,
    surface_mm: options.Surface = None,
    clear: Annotated[bool, Option("--clear", help="Go back to the route's amplitude, or the population's.")] = False,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Say how deeply a patient breathes, before or after their CT arrives.

    Example: dicomnode set-amplitude 123456 --diaphragm-mm 12
    """
    if [diaphragm_mm is not None, surface_mm is not None, clear].count(True) != 1:
        raise Refusal("Give one of --diaphragm-mm, --surface-mm and --clear.")
    if operations.set_amplitude(_catalog(config, data_dir), patient_id, diaphragm_mm, surface_mm):
        print("The node will look at this patient's CTs again.")
    else:
        print("Done. Nothing has arrived under this patient ID yet: check its spelling.")


def retry(case: options.CaseId, config: options.ConfigFile = None, data_dir: options.DataDir = None) -> None:
    """Run a failed case again, and offer its refused objects again.

    Example: dicomnode retry 3f9a1c27b0de
    """
    operations.retry(_catalog(config, data_dir), case)
    print(f"The node will look at case {case} again.")


def _catalog(config: Path | None, data_dir: Path | None) -> Catalog:
    return Catalog(load_config(config, data_dir=data_dir).folder)
