"""The commands that look at a node's cases, and move them on."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_table, printable
from dicomnode.errors import Refusal
from dicomnode.node import tokens


def status(config: options.ConfigFile = None, data_dir: options.DataDir = None, json: options.Json = False) -> None:
    """List a node's cases, with the reason for each that is held, and say whether the node is well.

    Example: dicomnode status --config dicomnode.toml
    """
    from dicomnode.node import overview
    from dicomnode.node.health import examine

    configuration, catalog = options.node_at(config, data_dir)
    found = overview.status(catalog)
    health = examine(configuration, catalog, Counter(case["state"] for case in found["cases"]))
    workers = [{"name": p.name, "device": p.device, "version": p.version} for p in health.processes if p.device]
    if json:
        print_json(found | {"health": health.status, "problems": health.problems, "workers": workers})
        return
    keys = "id", "patient_id", "pipeline", "subject", "state"
    rows = [[*map(case.get, keys), _remarks(case)] for case in found["cases"]]
    print_table(["Case", "Patient ID", "Pipeline", "Of", "State", "Reason or result"], rows)
    print(f"{found['instances']} objects received.")
    for worker in workers:
        print(f"{printable(worker['name'])} computes on {worker['device']}.")
    for problem in health.problems:
        print(printable(problem))


def _remarks(case: dict[str, Any]) -> str:
    latest, doing = case["latest_result"] or {}, (case["progress"] or {}).get("doing")
    alert = latest.get("alert") or {}
    raised = alert.get("raised") and "Earlier result: " * (not latest["current"]) + alert["headline"]
    return " ".join(filter(None, [raised, doing, case["reason"], case["result"]]))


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
    clear: Annotated[bool, Option("--clear", help="Take back the values given, and the risks accepted.")] = False,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Give a case what it lacks or, with no option, accept what it is held for.

    Example: dicomnode release 3f9a1c27b0de --fractions 35
    """
    from dicomnode.node import operations

    values: dict[str, Any] = {
        "fractions": fractions,
        "delivered": delivered,
        "diaphragm_mm": diaphragm_mm,
        "input_state": input_state,
        "breathing": breathing,
        "clear": clear,
    }
    operations.release(options.node_at(config, data_dir)[1], case, exclude or [], include or [], **values)
    print(f"The node will look at case {case} again.")


def set_amplitude(
    patient_id: options.PatientId,
    diaphragm_mm: Annotated[float | None, Option(help="The dome's excursion from exhale to inhale.")] = None,
    surface_mm: options.Surface = None,
    clear: Annotated[bool, Option("--clear", help="Go back to the route's amplitude, or the population's.")] = False,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Say how deeply a patient breathes, before or after their CT arrives.

    Example: dicomnode set-amplitude 123456 --diaphragm-mm 12
    """
    from dicomnode.node import operations

    if [diaphragm_mm is not None, surface_mm is not None, clear].count(True) != 1:
        raise Refusal("Give one of --diaphragm-mm, --surface-mm and --clear.")
    _say_if_known(operations.set_amplitude(options.node_at(config, data_dir)[1], patient_id, diaphragm_mm, surface_mm))


def set_trace(
    patient_id: options.PatientId,
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="A breathing trace: .vxp or CSV.")] = None,
    clear: Annotated[bool, Option("--clear", help="Go back to a sinusoid.")] = False,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Give the shape of a patient's breath, before or after their CT arrives.

    Example: dicomnode set-trace 123456 trace.vxp
    """
    from dicomnode.node import operations

    if clear == bool(file):
        raise Refusal("Give either a trace or --clear.")
    _say_if_known(operations.set_trace(options.node_at(config, data_dir)[1], patient_id, file))


def _say_if_known(is_known: bool) -> None:
    if is_known:
        print("The node will look at this patient's CTs again.")
    else:
        print("Done. Nothing has arrived under this patient ID yet: check its spelling.")


def retry(case: options.CaseId, config: options.ConfigFile = None, data_dir: options.DataDir = None) -> None:
    """Run a failed case again, and offer its refused objects again.

    Example: dicomnode retry 3f9a1c27b0de
    """
    from dicomnode.node import operations

    operations.retry(options.node_at(config, data_dir)[1], case)
    print(f"The node will look at case {case} again.")


def approve(
    result: Annotated[Path, Argument(metavar="RESULT", help="The result's folder as `status` lists it, or its name.")],
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Let the node send a result that waits for approval.

    Example: dicomnode approve 3f9a1c27b0de-71c0e55a9b24
    """
    from dicomnode.node import operations

    operations.approve(options.node_at(config, data_dir)[1], result.name)
    print("The result is approved.")


def token(
    name: Annotated[
        str, Argument(help="Whose it is, for the audit trail. A new name gets a new token.")
    ] = tokens.FIRST,
    renew: Annotated[bool, Option("--renew", help="Replace it, which ends its logins.")] = False,
    revoke: Annotated[bool, Option("--revoke", help="Delete it, which ends its logins.")] = False,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Print a token for the web page and its API.

    Example: dicomnode token physics
    """
    from dicomnode.node import audit

    if renew and revoke:
        raise Refusal("Give --renew or --revoke, and not both.")
    catalog, is_new = options.node_at(config, data_dir)[1], False
    if revoke:
        tokens.revoke(catalog.folder, name)
        print(f"The token of {name} is revoked.")
    else:
        secret, is_new = tokens.token_of(catalog.folder, name, renew)
        print(secret)
    if revoke or is_new:
        with catalog.transaction() as session:
            audit.record(session, "revoke-token" if revoke else "make-token", audit.operator(), name=name)
