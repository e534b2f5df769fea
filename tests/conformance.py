"""The tables in the docs that follow from the code. `python -m tests.conformance` writes them anew."""

import re
import textwrap

from pydicom import uid
from pydicom.charset import python_encoding

from dicomnode.dicom import limits
from dicomnode.dicom.details import KINDS, PRIVATE_CLASSES
from dicomnode.dicom.pixels import DECODERS, LOSSY
from dicomnode.node.config import Config
from dicomnode.node.network import application_entity
from dicomnode.node.outbox import ORDER
from dicomnode.node.receiver import STORED_CLASSES, SYNTAXES
from dicomnode.node.sender import OFFERED
from tests.real_data import ROOT

PAGES = ROOT / "docs/conformance.md", ROOT / "docs/formats.md"
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(columns, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (columns, ["---"] * len(columns), *rows))


def _named(value):
    if value in PRIVATE_CLASSES:
        return f"Varian's private {PRIVATE_CLASSES[value]}", value
    name = uid.UID(value).name
    return "Newer than pydicom's dictionary" if name == value else name, value


def _yes(fact):
    return "Yes" if fact else "No"


def _in_order(classes):
    return sorted(classes, key=lambda value: [int(part) for part in value.split(".")])


def used():
    rows = [
        [*_named(each), _yes(each in STORED_CLASSES), KINDS.get(each, "No"), _yes(each in ORDER.values())]
        for each in _in_order({*KINDS, *ORDER.values()})
    ]
    return _table(["SOP class", "UID", "Received", "Input as", "Written and sent"], rows)


def stored():
    return _table(["SOP class", "UID"], map(_named, _in_order({*STORED_CLASSES} - {*KINDS, *ORDER.values()})))


def syntaxes():
    rows = [
        [
            *_named(each),
            "CT, with a note" if each in LOSSY else "CT and dose",
            "Yes" if each in OFFERED else "SEG" if each == uid.RLELossless else "No",
        ]
        for each in SYNTAXES
        if each in DECODERS
    ]
    return _table(["Transfer syntax", "UID", "Decoded", "Sent"], rows)


def undecoded():
    return _table(["Transfer syntax", "UID"], [_named(each) for each in SYNTAXES if each not in DECODERS])


def associations():
    entity = application_entity("DICOMNODE", Config().idle_seconds)
    rows = {
        "Implementation Class UID": f"{entity.implementation_class_uid} (pynetdicom's)",
        "Implementation Version Name": entity.implementation_version_name,
        "Longest PDU received as SCP": f"{entity.maximum_pdu_size:,} bytes",
        "Associations accepted at once": str(Config().max_associations),
        "Wait for a connection": f"{entity.connection_timeout} s",
        "Wait for an association's request, acceptance or release": f"{entity.acse_timeout} s",
        "Wait for a response": f"{entity.dimse_timeout} s",
        "Silence after which an association is aborted": f"{entity.network_timeout} s",
    }
    return _table(["Parameter", "Value"], rows.items())


def character_sets():
    terms = [f"`{term}`" for term in python_encoding if term]
    return textwrap.fill(", ".join(term.replace(" ", "\0") for term in terms) + ".", 120).replace("\0", " ") + "\n"


def bounds():
    found = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    return _table(["At most", "Past it"], [[str(limit), limit.remedy] for limit in found])


def regenerated(page):
    tables = {f.__name__: f for f in (used, stored, syntaxes, undecoded, associations, character_sets, bounds)}
    return GENERATED.sub(lambda found: f"{found[1]}\n{tables[found[2]]()}\n{found[3]}", page.read_text("utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page), "utf-8")
