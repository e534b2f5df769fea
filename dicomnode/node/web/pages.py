"""The pages. They only show: their forms call the API."""

import re
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

import jinja2
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse

from dicomnode import __version__
from dicomnode.errors import Refusal
from dicomnode.node.overview import STATES
from dicomnode.node.web.api import Node, result_file
from dicomnode.pipelines.dose_notes import concerns
from dicomnode.pipelines.outlook import chance, digits_for, of_note
from dicomnode.pipelines.result import NOTICE

PAGE = 50
PIPELINES = {"accumulate": "Course", "synthesize": "4DCT", "": "Objects"}

router = APIRouter(include_in_schema=False)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("dicomnode.node.web")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.globals |= {"version": __version__, "notice": NOTICE, "pipelines": PIPELINES, "states": STATES}
    environment.filters |= {"chance": chance, "minute": lambda time: time[:16].replace("T", " "), "listed": _listed}
    environment.globals |= {"concerns": concerns, "digits_for": digits_for}
    return environment


def _listed(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} = {_listed(each)}" for name, each in value.items())
    return ", ".join(value) if isinstance(value, list) else str(value)


def page(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    who = {name: getattr(request.state, name, None) or "" for name in ("name", "proof")}
    title = request.app.state.board.config.ae_title
    return HTMLResponse(_templates().get_template(f"{template}.html").render(node=title, **who, **values), status)


@router.get("/login")
def login(request: Request) -> Response:
    return page(request, "login")


@router.get("/favicon.ico")
def no_icon() -> Response:
    return Response(status_code=204)


@router.get("/")
def cases(
    request: Request, node: Node, q: str = "", state: str = "", offset: Annotated[int, Query(ge=0)] = 0
) -> Response:
    asked: dict[str, Any] = {"q": q, "state": state, "offset": offset, "size": PAGE}
    return page(request, "cases", found=node.cases(q, state, offset, PAGE), problems=node.problems(), **asked)


@router.get("/cases/{case}")
def one_case(request: Request, case: str, node: Node) -> Response:
    found = node.detail(case)
    summary = node.summary_of(found)
    goals = of_note(summary) if "goals" in summary else []
    cbcts = {cbct.get("series"): cbct for cbct in summary.get("cbcts", ())}
    shown: dict[str, Any] = {"summary": summary, "goals": goals, "cbcts": cbcts, "others": node.others_of(found)}
    unreadable = re.search(r"`release --exclude (\S+)`", found.reason)
    return page(request, "case", case=found, unreadable=unreadable and unreadable[1], **shown)


@router.get("/cases/{case}/{name}.{kind}")
def file(case: str, name: str, kind: str, node: Node) -> Response:
    """At an address that leads to the login, where the API's would only refuse."""
    return result_file(case, f"{name}.{kind}", node)


@router.get("/cases/{case}/viewer")
def viewer(request: Request, case: str, node: Node, series: str = "") -> Response:
    found, rois = node.detail(case), []
    with suppress(Refusal):  # the images are still worth a look
        rois = [roi.name for roi in node.scans_of(found).structures]
    series = series or next((scan.series for scan in reversed(found.scans) if not scan.excluded), "")
    return page(request, "viewer", case=found, series=series, rois=rois)


@router.get("/destinations")
def destinations(request: Request, node: Node) -> Response:
    return page(request, "destinations", health=node.health(), webhook=bool(node.config.webhook))


@router.get("/api")
def api(request: Request) -> Response:
    return page(request, "api", paths=request.app.openapi()["paths"])
