"""The commands that look at a node's cases, and move them on."""

from collections import Counter
from typing import Annotated

from typer import Argument, Option

from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_table, printable
from dicomnode.errors import Refusal
from dicomnode.node import operations
from dicomnode.node.health import examine


def status(config: options.ConfigFile = None, data_dir: options.DataDir = None, json: options.Json = False) -> None:
    """List a node's cases, with the reason for each that is held, and say whether the node is well.

    Example: dicomnode status --config dicomnode.toml
    """
    configuration, catalog = options.node_at(config, data_dir)
    found = operations.status(catalog)
    health = examine(configuration, catalog, Counter(case["state"] for case in found["cases"]))
    workers = [{"name": p.name, "device": p.device, "version": p.version} for p in health.processes if p.device]
    if json:
        print_json(found | {"health": health.status, "problems": health.problems, "workers": workers})
        return
    keys = "id", "patient_id", "pipeline", "subject", "state"
    rows = [[*map(case.get, keys), f"{case['reason']} {case['result'] or ''}".strip()] for case in found["cases"]]
    print_table(["Case", "Patient ID", "Pipeline", "Of", "State", "Reason or result"], rows)
    print(f"{found['instances']} objects received.")
    for worker in workers:
        print(f"{printable(worker['name'])} computes on {worker['device']}.")
    for problem in health.problems:
        print(printable(problem))


def release(
    case: options.CaseId,
    fractions: options.Fractions = None,
    delivered: options.Delivered = None,
    diaphragm_mm: options.Diaphragm = None,
    input_state: options.State = None,
    breathing: options.Breathing = None,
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
        "breathing": breathing,
    }
    operations.release(options.node_at(config, data_dir)[1], case, exclude or [], include or [], **values)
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
    if operations.set_amplitude(options.node_at(config, data_dir)[1], patient_id, diaphragm_mm, surface_mm):
        print("The node will look at this patient's CTs again.")
    else:
        print("Done. Nothing has arrived under this patient ID yet: check its spelling.")


def retry(case: options.CaseId, config: options.ConfigFile = None, data_dir: options.DataDir = None) -> None:
    """Run a failed case again, and offer its refused objects again.

    Example: dicomnode retry 3f9a1c27b0de
    """
    operations.retry(options.node_at(config, data_dir)[1], case)
    print(f"The node will look at case {case} again.")
