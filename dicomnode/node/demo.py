"""A phantom course through a live node and back, all on loopback."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pynetdicom import StoragePresentationContexts, evt

from dicomnode.errors import Refusal
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.daemon import running
from dicomnode.node.network import PREPARED, application_entity
from dicomnode.node.overview import status
from dicomnode.node.sections import Destination, Route, Web
from dicomnode.node.sender import send
from dicomnode.pipelines.phantom_course import GOALS, write_course
from dicomnode.pipelines.settings import Progress, Settings
from dicomnode.pipelines.staging import save_object

LOOPBACK = "127.0.0.1"
BUSY = ("receiving", "queued", "running", "sending")


def run_demo(folder: Path, settings: Settings, progress: Progress) -> None:
    """Leaves input/ and goals.txt, the objects that came back in dicom/, and both results' reports and summaries."""
    progress("Building the phantom", 0.0)
    write_course(folder / "input")
    (folder / "goals.txt").write_text(GOALS)
    with tempfile.TemporaryDirectory() as data_dir, _receiving_into(folder / "dicom") as pacs:
        routes = (
            Route(pipeline="synthesize", settings=settings),
            Route(pipeline="accumulate", settings=settings, goals=folder / "goals.txt"),
        )
        brief: dict[str, Any] = {"port": 0, "quiet_seconds": 3, "min_free_gb": 0, "web": Web(enabled=False)}
        config = Config(**brief, data_dir=Path(data_dir), destinations=(pacs,), routes=routes)
        with running(config) as port:
            progress("Sending the course to the node", 0.1)
            node = Destination(ae_title=config.ae_title, host=LOOPBACK, port=port)
            answers = send(sorted((folder / "input").rglob("*.dcm")), Config(ae_title=pacs.ae_title), node)
            if refusals := {answer.refusal for answer in answers} - {""}:
                raise RuntimeError(f"the node refused the phantom: {refusals}")
            results = _await_results(Catalog(config.folder), progress)
        for pipeline, prefix in (("accumulate", ""), ("synthesize", "4dct_")):
            for name in ("report.html", "report.pdf", "summary.json"):
                shutil.copyfile(results[pipeline] / name, folder / f"{prefix}{name}")


def _await_results(catalog: Catalog, progress: Progress) -> dict[str, Path]:
    while True:
        cases = status(catalog)["cases"]
        for case in cases:
            if case["state"] not in (*BUSY, "sent"):
                raise Refusal(f"The demo's {case['pipeline']} case is {case['state']}: {case['reason']}")
        sent = [case for case in cases if case["state"] == "sent"]
        if len(sent) == len(cases):
            return {case["pipeline"]: Path(case["result"]) for case in sent}
        doing = ", ".join(f"{case['pipeline'] or 'node'} {case['state']}" for case in cases)
        progress(doing.capitalize(), 0.2 + 0.4 * len(sent))
        time.sleep(0.5)


@contextmanager
def _receiving_into(folder: Path) -> Iterator[Destination]:
    def store(event: evt.Event) -> int:
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        save_object(dataset, folder)
        return 0

    entity = application_entity("DEMO_PACS")
    entity.supported_contexts = StoragePresentationContexts
    server = entity.start_server((LOOPBACK, 0), block=False, evt_handlers=[PREPARED, (evt.EVT_C_STORE, store)])
    assert server is not None
    try:
        yield Destination(ae_title=entity.ae_title, host=LOOPBACK, port=server.server_address[1])
    finally:
        entity.shutdown()
