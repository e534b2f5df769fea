"""The commands that call another DICOM system."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dicomnode.api import scratch_folder
from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_table, printable, progress_bar
from dicomnode.dicom.inputs import read_inputs
from dicomnode.errors import Refusal
from dicomnode.node.config import Config, load_config, remote_named
from dicomnode.node.sections import Destination, checked_title

if TYPE_CHECKING:
    from dicomnode.node.answers import Answer

REMOTE = "AET@HOST:PORT, or an AE title from the configuration."
Calling = Annotated[
    str | None, Option(metavar="AET", help="Our own AE title. Default: the node's. To reach the node, give a peer's.")
]


def echo(
    remotes: Annotated[
        list[str] | None,
        Argument(metavar="[REMOTE]...", help=f"{REMOTE} Default: all destinations and sources, or else the node."),
    ] = None,
    calling: Calling = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Check that other systems answer the node's AE title and certificate.

    Example: dicomnode echo ORTHANC@127.0.0.1:4242
    """
    from dicomnode.node import network, stow

    configuration, found = load_config(config), []
    sources = [Destination(**source.model_dump()) for source in configuration.sources]
    listed = {(to.ae_title, to.where): to for to in (*sources, *configuration.destinations)}.values()
    named = [remote_named(configuration, name) for name in remotes or ()]
    for to in named or listed or [remote_named(configuration, configuration.ae_title)]:
        problem = None
        try:
            (stow.echo if to.url else network.echo)(_calling_as(configuration, calling), to)
        except network.Unavailable as cause:
            problem = str(cause)
        found.append({"ae_title": to.ae_title, "address": to.where, "problem": problem})
    if json:
        print_json(found)
    else:
        print_table(
            ["AE title", "Address", "Outcome"], [[*[*e.values()][:2], e["problem"] or "answers"] for e in found]
        )
    if silent := [f"{each['ae_title']}: {each['problem']}." for each in found if each["problem"]]:
        raise Refusal(" ".join(silent))


def send(
    inputs: Annotated[list[Path] | None, Argument(metavar="[INPUT]...", help="DICOM files, folders and zips.")] = None,
    to: Annotated[
        str | None,
        Option("--to", "--send-to", metavar="REMOTE", help=f"{REMOTE} Default: the node, or the case's destinations."),
    ] = None,
    case: Annotated[
        str | None, Option("--case", metavar="CASE", help="Send this case's result, in place of INPUT.")
    ] = None,
    calling: Calling = None,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Send DICOM files to the node or to another system, or a case's result once more.

    Example: dicomnode send export/ --to DICOMNODE@127.0.0.1:11112
    """
    from dicomnode.node.outbox import ORDER

    if bool(inputs) == bool(case):
        raise Refusal("Give either files to send, or --case.")
    configuration = load_config(config, data_dir=data_dir)
    target = remote_named(configuration, to or configuration.ae_title) if to or inputs else None
    caller = _calling_as(configuration, calling)
    if case:
        _send_case(configuration, caller, case, target)
        return
    assert inputs and target
    with scratch_folder() as scratch:
        rank = {kind: number for number, kind in enumerate(ORDER)}
        headers = sorted(read_inputs(inputs, scratch).require_readable(), key=lambda h: rank.get(h.kind, len(rank)))
        _conclude(target, list(_offer([Path(header.path) for header in headers], caller, target)))


def _calling_as(config: Config, title: str | None) -> Config:
    try:
        return config if title is None else config.model_copy(update={"ae_title": checked_title(title)})
    except ValueError as error:
        raise Refusal(f"--calling: {error}.") from error


def _send_case(config: Config, caller: Config, case_id: str, target: Destination | None) -> None:
    from dicomnode.node import audit, operations
    from dicomnode.node.catalog import Catalog
    from dicomnode.node.courier import record_answer
    from dicomnode.node.outbox import files_for
    from dicomnode.node.tables import Job

    catalog = Catalog(config.folder, database=config.database)
    result = operations.result_of(catalog, case_id)
    with catalog.transaction() as session:
        targets = (
            [target] if target else config.destinations_among(session.get_one(Job, result.name).request["destinations"])
        )
    if not targets:
        raise Refusal(f"Case {case_id} has no destination. Give --to.")
    for to in targets:
        files, answers = files_for(to, result), []
        for path, answer in zip(files, _offer(files, caller, to), strict=True):
            answers.append(answer)
            with catalog.transaction() as session:
                record_answer(session, result.name, path, to, answer, by=audit.operator())
        _conclude(to, [answer for answer in answers if answer.state != "declined"])


def _offer(files: Sequence[Path], config: Config, to: Destination) -> Iterator["Answer"]:
    from dicomnode.node import network, sender

    done = 0
    with progress_bar() as progress:
        try:
            for done, answer in enumerate(sender.send(files, config, to), 1):
                progress(f"Sending to {to.ae_title}", done / len(files))
                yield answer
        except network.Unavailable as cause:
            raise Refusal(f"Cannot send to {to.ae_title}: {cause}. {len(files) - done} objects are unsent.") from cause


def _conclude(to: Destination, answers: Sequence["Answer"]) -> None:
    print(f"{to.ae_title} has stored {sum(not answer.refusal for answer in answers)} objects.")
    for warning, count in Counter(answer.warning for answer in answers if answer.warning).items():
        print(f"For {count} of them, {printable(warning)}.")
    if refusals := Counter(answer.refusal for answer in answers if answer.refusal):
        raise Refusal(" ".join(f"{to.ae_title} did not store {count}: {why}." for why, count in refusals.items()))


def fetch(
    patient_id: options.PatientId,
    source: Annotated[
        str | None, Option("--from", metavar="REMOTE", help=f"{REMOTE} Default: all the configuration's sources.")
    ] = None,
    config: options.ConfigFile = None,
    data_dir: options.DataDir = None,
) -> None:
    """Have a PACS send a patient's CTs and radiotherapy objects to the running node.

    Example: dicomnode fetch 123456 --config dicomnode.toml
    """
    from dicomnode.node.fetcher import fetch_patient
    from dicomnode.node.network import Unavailable

    if not (patient_id := unicodedata.normalize("NFC", patient_id.strip())):
        raise Refusal("An empty patient ID would match every patient. Give one.")
    configuration, catalog = options.node_at(config, data_dir)
    named = remote_named(configuration, source) if source else None
    if (named and named.url) or not (named or configuration.sources):
        raise Refusal("There is no DICOM source to ask. List one as [[sources]], or give --from AET@HOST:PORT.")
    problems, total = [], 0
    for each in [named] if named else configuration.sources:
        try:
            listed, new, lost = fetch_patient(configuration, catalog, each, patient_id)
        except Unavailable as cause:
            problems.append(f"Cannot fetch from {each.ae_title}: {cause}.")
            continue
        total += listed
        print(f"{each.ae_title} has {listed} objects of this patient that the node can use. {new} were new to it.")
        if lost:
            problems.append(
                f"{lost} did not arrive. Check that the node is running, and that {each.ae_title} is among its peers."
            )
    if problems or not total:
        raise Refusal(" ".join(problems) or "Nothing was found under this patient ID. Check its spelling and case.")
