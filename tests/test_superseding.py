"""The last result at a destination is the one that stands, and `sent` means sent."""

import pytest
from sqlalchemy import select

from dicomnode.node import loops
from dicomnode.node.catalog import Catalog
from dicomnode.node.outbox import withdraw
from dicomnode.node.tables import Delivery, Job
from tests.servers import LOOPBACK, free_port, wait_for
from tests.stand_in import pacs
from tests.test_catalog import old_catalog


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(loops, "LONGEST_PAUSE_SECONDS", 0.1)


def doses(stored):
    return [each.SeriesDescription for each in stored if each.Modality == "RTDOSE"]


@pytest.mark.parametrize("status", [0xA700, 0xA900], ids=["full", "refusing"])
def test_a_dose_that_was_not_taken_in_time_never_follows_its_successor(node, serve, course, cli, status):
    failing = {("RTDOSE", "ACCUM 1"): status}
    with pacs("PACS", answer=lambda e: failing.get((e.dataset.Modality, e.dataset.SeriesDescription), 0)) as (
        to,
        stored,
    ):
        with serve(to):
            course.add_cbct(0)
            node.send(course.folder)
            wait_for(lambda: len(stored) == 2, "the plan and the SEG", 60)
            course.add_cbct(1)
            node.send(course.folder / "day_1")
            case = node.case("accumulate", "sent")
            failing.clear()
            assert cli("retry", case["id"], "--data-dir", node.data).status == 0
            node.case("accumulate", "sent")
        assert doses(stored) == ["ACCUM 2"]


def test_leaving_a_cbct_out_withdraws_its_result_and_sends_the_earlier_one_again(node, serve, course, cli):
    def exclude(series, state):
        release = "release", node.case("accumulate", state)["id"], "--data-dir", node.data
        assert cli(*release, "--exclude", series[0].SeriesInstanceUID).status == 0

    port = free_port()
    with serve({"ae_title": "PACS", "host": LOOPBACK, "port": port}):
        wrong = course.add_cbct(0)
        node.send(course.folder)
        wait_for(lambda: "does not answer" in node.case("accumulate", "sending")["reason"], "a try", 60)
        exclude(wrong, "sending")
        node.case("accumulate", "waiting")
        with pacs("PACS", port=port) as (_, stored):
            for day in (1, 2):
                wrong = course.add_cbct(day)
                node.send(course.folder / f"day_{day}")
                node.case("accumulate", "sent")
            exclude(wrong, "sent")
            assert "This earlier result stands again" in node.case("accumulate", "sent")["reason"]
    assert doses(stored) == ["ACCUM 1", "ACCUM 2", "ACCUM 1"]


def test_a_result_is_kept_until_a_destination_takes_it_and_follows_its_route(node, serve, course):
    def route(*titles):
        return [{"pipeline": "accumulate", "destinations": titles}]

    course.add_cbct()
    down = {"ae_title": "OLD", "host": LOOPBACK, "port": free_port()}
    with pacs("CTS", kinds=["ct"]) as (cts, _), pacs("NEW") as (new, stored):
        with serve(cts, routes=route("CTS")):
            node.send(course.folder)
            assert "takes its kinds" in node.case("accumulate", "kept")["reason"]
        with serve(down, routes=route("OLD")):
            wait_for(lambda: "does not answer" in node.case("accumulate", "sending")["reason"], "a try", 60)
        with serve(down, new, routes=route("NEW")):
            assert node.case("accumulate", "sent")["reason"] == ""
    assert doses(stored) == ["ACCUM 1"]


def test_a_withdrawn_4dct_leaves_no_half_series(tmp_path):
    states = {"CT_1/a": "sent", "CT_2/b": "sent", "CT_2/c": "pending", "CT_2/d": "pending", "CT_3/e": "pending"}
    with Catalog(tmp_path, create=True).transaction() as session:
        session.add(Job(id="job", case_id="case", request={}, state="published", reason="", round=1))
        session.flush()
        for to, rows in (("BEGUN", states), ("DOWN", dict.fromkeys(states, "pending"))):
            common = {"job_id": "job", "destination": to, "reason": ""}
            session.add_all(Delivery(**common, uid=path, path=path, state=state) for path, state in rows.items())
        withdraw(session, "case")
        left = session.execute(select(Delivery.destination, Delivery.path).filter_by(state="pending")).all()
    assert left == [("BEGUN", "CT_2/c"), ("BEGUN", "CT_2/d")]


def test_the_upgrade_drops_what_is_unsent_of_a_superseded_result(tmp_path):
    with old_catalog(tmp_path, "0003") as connection:
        for statement in (
            "patients VALUES ('P', 1.0, 1, 1, NULL)",
            "cases VALUES ('c', 'P', 'accumulate', '', 'ready', '', '', '{}', NULL, 'new')",
            "cases VALUES ('d', 'P', 'synthesize', '', 'ready', '', '', '{}', NULL, 'other')",
            "cases VALUES ('e', 'P', 'synthesize', '', 'held', '', '', '{}', NULL, NULL)",
            *(
                f"jobs VALUES ('{job}', '{case}', '', '{{}}', 'published', 1)"
                for job, case in (("old", "c"), ("new", "c"), ("other", "d"))
            ),
            *(f"deliveries VALUES (NULL, '{job}', 'PACS', '{job}', '', '', 'refused', 0)" for job in ("old", "new")),
        ):
            connection.exec_driver_sql(f"INSERT INTO {statement}")
    with Catalog(tmp_path).transaction() as session:
        assert session.scalars(select(Delivery.job_id)).all() == ["new"]
        assert session.scalars(select(Job.id).filter_by(state="computed")).all() == ["new"]
