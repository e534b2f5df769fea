"""A node in this process, with a stand-in for the registration, and destinations for it."""

import json
from contextlib import contextmanager

from pydicom import uid
from pynetdicom import AE, StoragePresentationContexts, evt

from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.rtdose import read_dose, write_dose
from dicomnode.dicom.rtplan import write_plan
from dicomnode.dicom.seg import write_probabilities
from dicomnode.dicom.writing import fingerprint
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from dicomnode.node import compute
from dicomnode.node.runner import Runner
from dicomnode.node.sections import Destination
from dicomnode.pipelines.dose_objects import extra_objects
from dicomnode.pipelines.staging import save_object
from tests.servers import LOOPBACK

UNCOMPRESSED = [uid.ImplicitVRLittleEndian]


def install(monkeypatch):
    """Returns each computation's settings. A CBCT described as 'bad' fails its checks; any goal is missed."""
    runs = []

    def objects(course, settings):
        for series in (image.series for image in course.images):
            if series.first.label == "bad" and (waiver := f"registration:{series.uid}") not in settings.accepted:
                raise Refusal(f"{series.uid} failed its checks.", waiver)
        key, like, dose = fingerprint(len(runs)), parse(course.ct.first.path), read_dose(course.dose.parts)
        cbct, label = read_ct(series), f"ACCUM {len(course.images)}"
        maps = [(Structure("Limb", series.frame), Volume((cbct.values > -500).float(), cbct.grid))]
        yield write_probabilities(maps, series, key, "PROBABILITY", 5004)
        yield (plan := write_plan(like, course.structure_set, None, 1, key, label, 5002, ""))
        yield write_dose(dose, like, plan, key, label, 5003)
        if "clinical" in settings.extras:
            yield write_dose(dose, like, course.dose.plan, f"{key} clinical", "CLINICAL", 5019)
        for extra in set(settings.extras) - {"clinical"}:
            for name in ("low", "high") if extra == "bounds" else (extra,):
                yield from extra_objects(name, dose, like, course.structure_set, None, 1, key, "ACCUM", "", ["1.2"])

    def accumulate(case, settings, store, goals, **given):
        runs.append(settings)
        return list(objects(case.course, settings)), case.schedule, goals

    def write_result(result, folder):
        written, schedule, goals = result
        for dataset in written:
            save_object(dataset, folder / "dicom")
        counts = {"planned": schedule.planned, "delivered": schedule.delivered}
        alert = {"raised": True, "level": "alert", "headline": f"ALERT: {goals[0].text}"} if goals else None
        alert = alert and alert | {
            "basis": "protocol",
            "rule": "",
            "missed": 1,
            "at_risk": 0,
            "unjudged": 0,
            "probability": 1,
        }
        (folder / "summary.json").write_text(json.dumps({"fractions": counts, "alert": alert}))

    monkeypatch.setattr(compute, "accumulate", accumulate)
    monkeypatch.setattr(compute, "write_result", write_result)
    compute_here(monkeypatch)
    return runs


def compute_here(monkeypatch):
    monkeypatch.setattr(Runner, "_compute", lambda runner, job_id, task: (0, compute.compute(task)))


@contextmanager
def pacs(title, seg_syntaxes=UNCOMPRESSED, seg_status=0, port=0, answer=None, ssl_context=None, **options):
    """Yields a destination and what it has stored. `answer(event)` is the status for each object."""
    stored = []

    def store(event):
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        status = answer(event) if answer else seg_status if dataset.Modality == "SEG" else 0
        stored.extend([dataset] if status in (0, 0xB000) else [])
        return status

    entity = AE(title)
    entity.supported_contexts = StoragePresentationContexts
    entity.add_supported_context("1.2.840.10008.1.1")
    entity.remove_supported_context(uid.SegmentationStorage)
    if seg_syntaxes:
        entity.add_supported_context(uid.SegmentationStorage, seg_syntaxes)
    server = entity.start_server((LOOPBACK, port), False, ssl_context, [(evt.EVT_C_STORE, store)])
    try:
        yield Destination(ae_title=title, host=LOOPBACK, port=server.server_address[1], **options), stored
    finally:
        entity.shutdown()


def names(stored):
    return [f"{dataset.Modality} {dataset.SeriesDescription.split()[0]}" for dataset in stored]
