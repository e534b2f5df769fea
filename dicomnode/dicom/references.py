"""What a patient's objects reference, and is not among them."""

from collections.abc import Collection, Iterable, Iterator

from dicomnode.dicom.header import Header


def lacking(referrers: Iterable[Header], known: Collection[Header]) -> set[str]:
    """The UIDs of instances and, where a structure set lists none, of its series."""
    wanted = {uid for header in referrers if not header.ours and not header.damage for uid in _references(header)}
    return wanted - {uid for header in known for uid in (header.uid, header.series)}


def _references(header: Header) -> Iterator[str]:
    yield from (*header.plans, *header.structure_sets)
    if header.kind == "RTSTRUCT" and header.detail["volumes"]:
        yield from header.detail["images"] or header.detail["series"]
    if header.kind == "REG":
        yield from (uid for entry in header.detail["items"] if entry["of_ct"] for uid in entry["images"])
