"""Files to one destination, by C-STORE or STOW-RS."""

from collections.abc import Generator, Sequence
from pathlib import Path

from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import Association, build_context

from dicomnode.dicom.encoding import parse
from dicomnode.node import stow
from dicomnode.node.answers import NOT_ACCEPTED, Answer, answer_to
from dicomnode.node.config import Config
from dicomnode.node.logs import cause_of
from dicomnode.node.network import Stalled, associated
from dicomnode.node.sections import Destination

OFFERED = ExplicitVRLittleEndian, ImplicitVRLittleEndian


def send(paths: Sequence[Path], config: Config, to: Destination) -> Generator[Answer, None, None]:
    """An answer for each file in turn, until the destination is `Unavailable`."""
    kinds = [_stored_as(path) for path in paths]
    readable = [(path, kind) for path, kind in zip(paths, kinds, strict=True) if kind]
    answers = stow.store([path for path, _ in readable], config, to) if to.url else _store(readable, config, to)
    try:
        for kind in kinds:
            yield next(answers) if kind else Answer("its file is gone or cannot be read")
    finally:
        answers.close()


def _stored_as(path: Path) -> tuple[UID, UID] | None:
    try:
        dataset = parse(path, pixels=False)
        return dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID
    except Exception as error:  # pydicom has no one exception for malformed bytes
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            raise  # the disk's fault, which may pass
        return None


def _store(
    files: Sequence[tuple[Path, tuple[UID, UID]]], config: Config, to: Destination
) -> Generator[Answer, None, None]:
    kinds = {kind for _, kind in files}
    contexts = [build_context(sop_class, list(OFFERED)) for sop_class in {sop_class for sop_class, _ in kinds}]
    # In a context of its own: given a choice within one, most destinations take the uncompressed syntax.
    contexts += [build_context(sop_class, syntax) for sop_class, syntax in kinds if syntax not in OFFERED]
    with associated(config, to, contexts[:128]) as association:
        for path, (sop_class, syntax) in files:
            yield _store_one(association, path, sop_class, syntax)


def _store_one(association: Association, path: Path, sop_class: UID, syntax: UID) -> Answer:
    accepted = {c.transfer_syntax[0] for c in association.accepted_contexts if c.abstract_syntax == sop_class}
    if syntax not in accepted and accepted.isdisjoint(OFFERED):
        return Answer(NOT_ACCEPTED.format(sop_class))
    try:
        dataset = parse(path)
        if syntax not in accepted and syntax.is_compressed:
            dataset.decompress(generate_instance_uid=False)
        status = association.send_c_store(dataset).get("Status")
    except Exception as error:  # of any decoder
        if association.is_established and not isinstance(error, OSError | MemoryError):
            return Answer(f"it does not accept {syntax.name}, and the object cannot be converted ({cause_of(error)})")
        status = None
    if status is None:
        raise Stalled("it broke the connection off")
    return answer_to(sop_class, status)
