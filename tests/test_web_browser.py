"""The page in headless Chromium, on a node that really computes."""

import csv
import io
import re

import numpy as np
import pydicom
import pytest
from playwright.sync_api import expect

from dicomnode.node.tokens import token_of
from tests import builders, stand_in
from tests.browser import Client, browsing, log_in
from tests.builders import PATIENT_ID
from tests.servers import wait_for
from tests.test_synthesis import thorax_ct

SCRIPT, FORMULA = "<script>alert(1)</script>", "=1+1"
PATIENT = "=cmd<img src=x onerror>^Zebra"
QUICK = {"samples": 8, "sampler": "laplace", "mesh_mm": 16}
PIXELS = (
    "canvas => Array.from(canvas.getContext('2d').getImageData(110, 340, 680, 1).data.filter((_, k) => k % 4 == 1))"
)


@pytest.fixture
def runs(monkeypatch):
    stand_in.compute_here(monkeypatch)


def with_a_bone_on_the_left(x, y, z):
    return builders.limb(x, y, z) + 1500 * (np.hypot(x - 24, y) < 7)


def test_a_course_is_watched_from_receiving_to_sent_and_its_names_stay_text(node, serve, course, tmp_path):
    heights = np.arange(-30, 31, 3)
    course.ct = builders.ct(course.folder / "ct", with_a_bone_on_the_left, heights, size=(48, 48), spacing=(2, 2))
    rois = [(name, builders.prism(builders.square(half), heights[7:14])) for name, half in ((SCRIPT, 10), (FORMULA, 6))]
    drawn = builders.structure_set(course.folder / "rtstruct.dcm", rois, course.ct)
    plan = builders.plan(course.folder / "rtplan.dcm", drawn, 30, RTPlanLabel="<b>plan</b>")
    builders.dose(course.folder / "rtdose.dcm", builders.slope, heights, plan)
    course.add_cbct(error=(6, 0, 0), anatomy=with_a_bone_on_the_left)
    builders.edit(course.folder, PatientName=PATIENT)
    (course.folder / "ct/001.dcm").unlink()
    (tmp_path / "goals.txt").write_text(f"{FORMULA} Dmean < 61 Gy\n")
    route = {"pipeline": "accumulate", "settings": QUICK, "goals": tmp_path / "goals.txt", "approve": True}

    with (
        stand_in.pacs("PACS") as (pacs, stored),
        serve(pacs, routes=[route], web=node.web, quiet_seconds=3),
        browsing(node.page) as page,
    ):
        page.goto("/destinations")
        log_in(page, token_of(node.data, "admin")[0])
        page.get_by_role("button", name="Test").click()
        expect(page.get_by_role("status")).to_have_text("PACS answers.")
        page.get_by_role("link", name="Cases").click()
        node.send(course.folder)
        expect(page.locator(".state")).to_have_text("receiving")
        page.get_by_role("link", name="Course: RTPLAN '<b>plan</b>'").click()
        state = page.locator("#state .state")
        expect(state).to_have_text("held")
        expect(page.locator("#state")).to_contain_text("lacks 1 of the 21 slices")
        expect(page.locator("h1")).to_contain_text(PATIENT.replace("^", " "))

        page.get_by_role("button", name="Release").click()
        expect(state).to_have_text("unapproved")
        expect(page.locator("#state .banner").first).to_contain_text(
            f"ALERT: review the plan. By the end of the course, 1 of 1 goal missed: {FORMULA} Dmean"
        )
        assert stored == []
        case = page.url
        page.get_by_role("link", name="Report", exact=True).click()
        expect(page.locator("body > :first-child")).to_contain_text("ALERT")
        expect(page.get_by_role("cell", name=SCRIPT, exact=True).first).to_be_visible()
        assert page.evaluate("[...document.images].every(image => image.naturalWidth) && !document.scripts.length")
        first = node.case("accumulate", "unapproved")["latest_result"]["id"]
        (tmp_path / "goals.txt").write_text(f"{FORMULA} Dmean < 60.9 Gy\n")  # a newer result comes during the reading
        Client(node).post(f"/api{case.removeprefix(node.page)}/retry")
        assert node.case("accumulate", "unapproved")["latest_result"]["id"] != first
        page.go_back()
        page.get_by_role("button", name="Approve and send").click()
        expect(page.get_by_role("status")).to_contain_text("newer result")
        page.get_by_role("link", name="Report", exact=True).click()
        page.go_back()
        page.get_by_role("button", name="Approve and send").click()
        expect(state).to_have_text("sent")
        assert [each.Modality for each in stored] == ["RTSTRUCT", "REG", "RTPLAN", "RTDOSE", "SEG", "SR", "DOC"]
        assert {event["party"] for event in node.events("release", "approve")} == {"admin (web, from 127.0.0.1)"}

        check_the_viewer(page)
        page.goto("/")
        for search, count in (("zebra 4711", 1), ("okapi", 0)):
            page.get_by_role("searchbox").fill(search)
            page.get_by_role("button", name="Search").click()
            page.wait_for_url(re.compile(search[:5]))
            expect(page.get_by_role("link", name="Course:")).to_have_count(count)
        client = Client(node)
        for url in ("/api/cases.csv", f"{case.removeprefix(node.page)}/dvh.csv"):
            cells = [cell for row in csv.reader(io.StringIO(client.get(url).text)) for cell in row]
            assert any(cell.startswith("'=") for cell in cells)
            assert not any(cell.startswith("=") for cell in cells)
        page.get_by_role("button", name="Log out").click()
        page.wait_for_url("**/login")
        page.goto(case)
        expect(page.get_by_label("Token")).to_be_visible()


def check_the_viewer(page):
    def bone_mm():
        """Across the middle of the picture, from its centre. Its 48 pixels of 2 mm fill the 680 of its height."""
        return (np.flatnonzero(np.array(page.locator("canvas").evaluate(PIXELS)) > 250).mean() - 339.5) * 96 / 680

    page.get_by_role("link", name="Viewer").click()
    expect(page.locator("#position")).to_have_text("Slice 10 of 20, z = 0.0 mm")
    page.locator("canvas").hover()
    page.mouse.wheel(0, -100)
    expect(page.locator("#position")).to_have_text("Slice 11 of 20, z = 3.0 mm")
    page.get_by_label("Level").fill("500")
    page.get_by_label("Width").fill("400")
    page.get_by_label("Blend").fill("0")
    assert bone_mm() == pytest.approx(24, abs=1)  # the patient's left is on the right
    page.get_by_label("Blend").fill("100")
    assert bone_mm() == pytest.approx(30, abs=1)
    page.get_by_label("Deformed onto").check()
    expect(page.locator("#placed")).to_contain_text("deformable")
    assert bone_mm() == pytest.approx(24, abs=1)
    page.get_by_label("Level").fill("3000")
    assert max(page.locator("canvas").evaluate(PIXELS)) == 0
    page.get_by_label("Plane").select_option("sagittal")
    page.get_by_label("Planned contour").select_option(SCRIPT)
    expect(page.locator("#position")).to_contain_text(re.compile(r"of 48, x = -?1.0 mm"))


def test_a_trace_and_an_amplitude_from_the_page_are_in_the_motion_report(node, serve, tmp_path):
    slices = thorax_ct(tmp_path / "input/ct")
    tumour = builders.prism(builders.circle(10, (-60, 20)), [-25, -20, -15])
    builders.structure_set(tmp_path / "input/rtstruct.dcm", [("GTV", tumour)], slices)
    seconds = np.arange(0, 60, 0.1)
    rows = (f"{t:.1f},{np.cos(np.pi * t / 5) ** 4:.4f}" for t in seconds)
    (tmp_path / "trace.csv").write_text("\n".join(["time_s,inhale_up", *rows]))
    for file in (tmp_path / "input").rglob("*.dcm"):
        builders.edit(file, SeriesDescription="DIBH")  # which holds it until its state is given
    route = {"pipeline": "synthesize", "settings": {"phases": 3, "model": "population"}}
    with serve(routes=[route], web=node.web), browsing(node.page) as page:
        node.send(tmp_path / "input")
        page.goto(f"/cases/{node.case('synthesize', 'held')['id']}")
        log_in(page, token_of(node.data, "admin")[0])
        page.get_by_label("Trace").set_input_files(tmp_path / "trace.csv")
        page.get_by_role("button", name="Upload trace").click()
        expect(page.locator("#breathing")).to_contain_text("period of 5.0 s")
        page.get_by_label("Diaphragm").fill("12")
        page.get_by_role("button", name="Set amplitude").click()
        expect(page.locator("#breathing")).to_contain_text("12.0 mm at the diaphragm")
        page.get_by_label("input-state").select_option("mid")
        page.get_by_role("button", name="Set values").click()
        told = wait_for(lambda: node.status()["cases"][0]["progress"], "progress")
        assert told["doing"]
        expect(page.locator("#state .state")).to_have_text("kept")
        page.get_by_role("link", name="Report", exact=True).click()
        first = page.locator("body > :first-child")
        expect(first).to_contain_text(re.compile(r"^SYNTHETIC.*population.*12.0 mm \(set for the patient\)"))
        expect(page.get_by_text("period of 5.0 ± 0.0 s")).to_be_visible()
        loop = page.get_by_alt_text("The breathing loop")
        frame = loop.screenshot()
        wait_for(lambda: loop.screenshot() != frame, "the loop to move", 30)
    (pdf,) = node.data.glob("results/*/dicom/DOC_4900/*.dcm")
    assert (pydicom.dcmread(pdf).SeriesDescription, pydicom.dcmread(pdf).PatientID) == ("SYNTH 4D REPORT", PATIENT_ID)
