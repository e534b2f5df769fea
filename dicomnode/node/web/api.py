"""The JSON API. The docstrings become its OpenAPI description."""

import csv
import io
import tempfile
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.security import HTTPBearer

from dicomnode.errors import Refusal
from dicomnode.geometry.sections import Plane
from dicomnode.node import audit, network, operations, stow
from dicomnode.node.web import schemas
from dicomnode.node.web.access import NO_SCRIPT
from dicomnode.node.web.board import FILES, Board
from dicomnode.node.web.schemas import Done
from dicomnode.pipelines.staging import PARTIAL
from dicomnode.pipelines.typed import as_text

AGAIN = Done(message="The node will look at this case again.")
EARLIER = b'<p class="banner caution"><strong>An earlier result: the case has changed since.</strong></p>'
TRACE = {"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}}


def _board(request: Request) -> Board:
    return request.app.state.board


def _by(request: Request) -> str:
    return str(request.state.by)


async def _body(request: Request) -> bytes:
    return await request.body()


Node = Annotated[Board, Depends(_board)]
By = Annotated[str, Depends(_by)]
open_router = APIRouter(prefix="/api", include_in_schema=False)
router = APIRouter(
    prefix="/api",
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the description alone: `Access` checks it
    responses={"4XX": {"description": "Refused. `detail` names the cause and the remedy."}},
)


@open_router.post("/login")
def log_in(given: schemas.Credentials, node: Node, request: Request, response: Response) -> Done:
    if (by := request.app.state.access.log_in(given.token, request, response)) is None:
        raise HTTPException(401, "That is not a token of this node. `dicomnode token` prints one.")
    with node.catalog.transaction() as session:
        audit.record(session, "login", by)
    return Done(message="Logged in.")


@open_router.post("/logout")
def log_out(request: Request, response: Response) -> Done:
    request.app.state.access.log_out(request, response)
    return Done(message="Logged out.")


@router.get("/cases")
def list_cases(
    node: Node,
    q: Annotated[str, Query(description="Words in the patient's name or ID, or the case's.")] = "",
    state: Annotated[str, Query(description="A state, or `alert`.")] = "",
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> schemas.Cases:
    """The cases with their state and progress. Those that need someone come first."""
    return node.cases(q, state, offset, limit)


@router.get("/cases.csv", response_class=Response)
def export_cases(node: Node, q: str = "", state: str = "") -> Response:
    """The same for a spreadsheet, without a limit."""
    columns, stream = (
        ["id", "patient_id", "patient", "last_arrival", "pipeline", "subject", "state", "reason"],
        io.StringIO(),
    )
    table = csv.writer(stream)
    table.writerow([*columns, "verdict", "verdict_is_current"])
    for case in node.cases(q, state).cases:
        latest = case.latest_result
        verdict = [latest.alert.headline, "yes" if latest.current else "no"] if latest and latest.alert else ["", ""]
        table.writerow(map(as_text, [*(getattr(case, name) for name in columns), *verdict]))
    saved = {"Content-Disposition": 'attachment; filename="cases.csv"'}
    return Response(stream.getvalue().encode("utf-8-sig"), media_type="text/csv", headers=saved)


@router.get("/cases/{case}")
def show_case(case: str, node: Node) -> schemas.CaseDetail:
    """A case with its scans, its latest result and its patient's history."""
    return node.detail(case)


@router.get("/cases/{case}/files/{name}", response_class=FileResponse)
def result_file(case: str, name: str, node: Node) -> Response:
    """Of the latest result: report.html, report.pdf, summary.json or dvh.csv."""
    result = node.result_of(found := node.case(case))
    if name not in FILES or result is None or not (result / name).exists():
        raise HTTPException(404, "This case has no such file.")
    policy = {"Content-Security-Policy": NO_SCRIPT}
    if name == "report.html" and found.latest_result and not found.latest_result.current:
        return HTMLResponse((result / name).read_bytes().replace(b"<body>", b"<body>" + EARLIER, 1), headers=policy)
    shown = "inline" if name.endswith(".html") else "attachment"
    return FileResponse(result / name, headers=policy, filename=f"{case}-{name}", content_disposition_type=shown)


@router.get("/cases/{case}/rois")
def list_rois(case: str, node: Node) -> list[str]:
    """The names of the ROIs that a slice can outline."""
    return [roi.name for roi in node.scans_of(node.case(case)).structures]


@router.get("/cases/{case}/slice")
def cut_slice(
    case: str,
    node: Node,
    plane: Plane = "axial",
    index: Annotated[int | None, Query(description="From 0. By default, through the ROI or the scan.")] = None,
    series: Annotated[str | None, Query(description="One of the case's scans.")] = None,
    deformed: Annotated[bool, Query(description="Bring the scan onto the CT by our registration.")] = False,
    roi: str | None = None,
) -> schemas.Slice:
    """A plane of the planning CT, and a scan in the same plane."""
    found = node.case(case)
    registration = node.registrations_of(found).get(series or "") if deformed else None
    if deformed and registration is None:
        raise Refusal("The latest result has no registration of this scan.")
    return node.slicer.cut(node.scans_of(found), plane, index, series, registration, roi)


@router.post("/cases/{case}/retry")
def retry(case: str, node: Node, by: By) -> Done:
    """Run a failed case again, and offer its refused objects again."""
    operations.retry(node.catalog, node.case(case).id, by)
    return AGAIN


@router.post("/cases/{case}/release")
def release(case: str, node: Node, by: By, given: schemas.Release | None = None) -> Done:
    """Give a case what it lacks, exclude or include a fraction's CBCT, or accept what it is held for."""
    values = (given or schemas.Release.model_validate({})).model_dump()
    operations.release(node.catalog, node.case(case).id, by=by, **values)
    return AGAIN


@router.post("/cases/{case}/approve")
def approve(case: str, given: schemas.Approval, node: Node, by: By) -> Done:
    """Let the node send a result that waits for approval."""
    if not given.result.startswith(f"{node.case(case).id}-"):
        raise Refusal("That result is not this case's.")
    operations.approve(node.catalog, given.result, by)
    return Done(message="The result is approved.")


@router.post("/cases/{case}/resend")
def resend(case: str, node: Node, by: By, given: schemas.Target | None = None) -> Done:
    """Send the whole result once more."""
    operations.resend(node.config, node.catalog, node.case(case).id, given.destination if given else None, by)
    return Done(message="The node will send the result again.")


@router.put("/cases/{case}/amplitude")
def set_amplitude(case: str, given: schemas.Amplitude, node: Node, by: By) -> Done:
    """Say how deeply this case's patient breathes. It holds for all their cases."""
    operations.set_amplitude(node.catalog, node.case(case).patient_id, given.diaphragm_mm, given.surface_mm, by)
    return AGAIN


@router.put("/cases/{case}/trace", openapi_extra=TRACE)
def set_trace(case: str, content: Annotated[bytes, Depends(_body)], node: Node, by: By) -> Done:
    """Give this case's patient a breathing trace. The body is a .vxp or a CSV file."""
    folder = node.catalog.folder / "objects"  # where patient data belongs, and housekeeping clears what a crash leaves
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=PARTIAL) as file:
        Path(file.name).write_bytes(content)
        operations.set_trace(node.catalog, node.case(case).patient_id, Path(file.name), by)
    return AGAIN


@router.delete("/cases/{case}/trace")
def clear_trace(case: str, node: Node, by: By) -> Done:
    """Go back to a sinusoid."""
    operations.set_trace(node.catalog, node.case(case).patient_id, None, by)
    return AGAIN


@router.get("/destinations")
def list_destinations(node: Node) -> schemas.Health:
    """The node's health, and each destination's."""
    return node.health()


@router.post("/destinations/echo")
def echo(node: Node, by: By, given: schemas.Target | None = None) -> Done:
    """Call one of the configuration's destinations, or all."""
    title, outcomes = given.destination if given else None, []
    if not (targets := node.config.destinations_among(None if title is None else [title])):
        raise HTTPException(404, "The configuration has no such destination.")
    silent = False
    for to in targets:
        try:
            (stow.echo if to.url else network.echo)(node.config, to)
            outcomes.append(f"{to.ae_title} answers.")
        except network.Unavailable as cause:
            silent = True
            outcomes.append(f"{to.ae_title}: {cause}.")
    with node.catalog.transaction() as session:
        audit.record(session, "echo", by, reason=(message := " ".join(outcomes)))
    if silent:
        raise Refusal(message)
    return Done(message=message)
