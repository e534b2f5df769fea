"""One job, as a process of its own: a crash or a lack of memory here cannot take the node down.

Usage: python -m dicomnode.node.compute DATA_DIR JOB_ID. A refusal is printed as JSON, with exit status 2.
"""

import json
import os
import sys
import threading
from pathlib import Path

from sqlalchemy import select

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.header import silence_pydicom
from dicomnode.errors import Refusal
from dicomnode.node.catalog import Case, Catalog, Instance, Job
from dicomnode.pipelines.accumulate import accumulate
from dicomnode.pipelines.cases import SynthesisCase, link
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.settings import Settings
from dicomnode.pipelines.staging import staged
from dicomnode.pipelines.synthesize import synthesize
from dicomnode.report.folder import write_result


def compute(catalog: Catalog, job_id: str) -> None:
    with catalog.transaction() as session:
        job = session.get_one(Job, job_id)
        request = job.request
        theirs = select(Instance).filter_by(patient_id=session.get_one(Case, job.case_id).patient_id)
        rows = {row.id: row for row in session.scalars(theirs)}
    headers = [rows[number].header_in(catalog.folder) for number in request["instances"]]
    collection = Collection(headers, request["cbct_sources"], request["unfinished"])
    settings = Settings(**request["settings"])
    case = link(collection, request["pipeline"], request["anchor"], settings)
    with staged(catalog.result_of(job_id)) as folder:
        if isinstance(case, SynthesisCase):
            write_result(synthesize(case, settings, **request.get("amplitude", {})), folder)
        else:
            write_result(accumulate(case, settings, FractionStore(catalog.folder / "fractions")), folder)


def _end_with_the_node() -> None:
    """The node holds our standard input open for as long as it lives, however it dies."""
    os.read(0, 1)
    os._exit(1)


def outcome_of(refusal: Refusal) -> str:
    return json.dumps({"state": refusal.state, "reason": str(refusal), "waiver": refusal.waiver})


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_node, daemon=True).start()
    silence_pydicom()
    try:
        compute(Catalog(Path(sys.argv[1])), sys.argv[2])
    except Refusal as refusal:
        print(outcome_of(refusal))
        sys.exit(2)
