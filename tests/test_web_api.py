"""The API and its guards, approvals and the webhook. The registration is a stand-in."""

import json
import re
import shutil
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests
import trustme

from dicomnode.errors import Refusal
from dicomnode.node.tokens import token_of
from dicomnode.node.web import access, server
from tests.browser import Client
from tests.builders import PATIENT_ID, PATIENT_NAME, edit
from tests.servers import LOOPBACK, free_port, wait_for
from tests.stand_in import names, pacs


def logged_in(node, name="admin"):
    """As a browser is, with the proof that its page holds."""
    client = Client(node, None)
    assert client.post("/api/login", json={"token": token_of(node.data, name)[0]}).status_code == 200
    return client, {"X-CSRF-Token": re.search(r'csrf-token" content="(.+?)"', client.get("/").text)[1]}


def test_nothing_is_served_without_a_login_or_to_another_site(node, serve, course, cli, monkeypatch, caplog):
    course.add_cbct()
    with serve(web=node.web):
        node.send(course.folder)
        case, ours = node.case("accumulate", "kept")["id"], Client(node)
        described = ours.json("/openapi.json")["paths"]
        routes = [
            (method, path.format(case=case, name="summary.json")) for path in described for method in described[path]
        ]
        pages = ["/", "/api", "/destinations", *(f"/cases/{case}{end}" for end in ("", "/viewer", "/summary.json"))]
        assert len(routes) > 12
        assert all(ours.get(path).status_code == 200 for path in pages)
        assert "Zebra" in ours.get("/").text
        browser, proof = logged_in(node)
        assert token_of(node.data, "admin")[0] not in str(browser.cookies.get_dict())
        for method, path in (*routes, *(("get", path) for path in (*pages, "/openapi.json", "/static/../api/cases"))):
            for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {'x' * 43}"}):
                answer = Client(node, None).request(method, path, headers=headers)
                assert answer.status_code in (303, 401)
                assert not re.search(f"Zebra|{PATIENT_ID}", answer.text)
            for foreign in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
                assert browser.request(method, path, headers=proof | foreign).status_code == 403
            if method != "get":
                assert browser.request(method, path).status_code == 403
        assert node.events("retry", "release", "set-amplitude") == []
        assert browser.post(f"/api/cases/{case}/retry", headers=proof).status_code == 200
        assert Client(node, None).post("/api/login", json={"token": ""}).status_code == 401
        assert ours.post(f"/api/cases/{case}/release", data=b" " * 70_000).status_code == 413

        own, (theirs, _) = Client(node, "physics"), logged_in(node, "physics")
        assert cli("token", "physics", "--revoke", "--data-dir", node.data).status == 0
        assert [client.get("/api/cases").status_code for client in (own, theirs, browser)] == [401, 401, 200]
        monkeypatch.setattr(access, "LOGIN_SECONDS", -1)
        (late := Client(node, None)).post("/api/login", json={"token": token_of(node.data, "admin")[0]})
        assert late.get("/api/cases").status_code == 401
    assert cli("token", "--data-dir", node.data).out.strip() == ours.headers["Authorization"].split()[1]
    assert (node.data / "tokens/admin").stat().st_mode & 0o077 == 0
    assert "name" in cli("token", "../catalog.sqlite", "--revoke", "--data-dir", node.data).refusal
    assert ours.headers["Authorization"].split()[1] not in caplog.text


def test_only_the_result_that_was_read_is_approved_and_each_action_is_audited(node, serve, course, cli):
    course.add_cbct()
    routes = [{"pipeline": "accumulate", "approve": True}]
    with pacs("PACS", probability_maps=False) as (to, stored), serve(to, routes=routes, web=node.web):
        node.send(course.folder)
        client, url = Client(node, "physics"), f"/api/cases/{(case := node.case('accumulate', 'unapproved'))['id']}"
        first = case["latest_result"]["id"]
        assert "waits for approval" in client.post(f"{url}/resend").json()["detail"]
        assert "waits for approval" in cli("send", "--case", case["id"], "--data-dir", node.data).refusal
        series = course.add_cbct(1)[0].SeriesInstanceUID
        node.send(course.folder / "day_1")
        second = node.case("accumulate", "unapproved")
        assert "newer result" in client.post(f"{url}/approve", json={"result": first}).json()["detail"]
        assert stored == []
        assert cli("approve", second["result"], "--data-dir", node.data).status == 0
        node.case("accumulate", "sent")
        assert client.post(f"{url}/resend", json={"destination": "PACS"}).ok
        node.case("accumulate", "sent")
        assert [each.SeriesDescription for each in stored] == ["ACCUM 2"] * 4
        assert client.json("/api/destinations")["destinations"][0]["last_stored"]

        assert client.post(f"{url}/release", json={"exclude": [series]}).ok
        assert node.case("accumulate", "unapproved")["latest_result"]["id"] == first
        assert [scan["excluded"] for scan in client.json(url)["scans"]] == [False, True]
        assert client.json(f"{url}/slice", series=series, plane="coronal")["scan"]
        for given, left in (({"delivered": 2}, {"delivered": 2}), ({"clear": True}, {})):
            assert client.post(f"{url}/release", json=given).ok
            assert client.json(url)["given"] == left
        assert client.get("/api/cases?state=alerts").status_code == 422
        for verb, method, given, cause in (
            ("release", "post", {"delivered": 0}, "delivered"),
            ("release", "post", {"delivered": True}, "delivered"),
            ("release", "post", {}, "not held"),
            ("amplitude", "put", {"diaphragm_mm": 5, "surface_mm": 1}, "not both"),
            ("trace", "put", {}, "trace"),
        ):
            assert cause in client.request(method, f"{url}/{verb}", json=given).json()["detail"]
        assert client.get(f"{url}/files/..%2F..%2Fcatalog.sqlite").status_code == 404
        assert client.get("/api/cases/none").status_code == 404
    events = [(event["action"], event["party"].split()[0]) for event in node.events("resend", "release")]
    assert events == [("resend", "physics"), *[("release", "physics")] * 3]
    assert [event["job"] for event in node.events("approve")] == [second["latest_result"]["id"]]


def test_an_unsent_result_follows_a_route_that_now_asks_for_approval_or_no_longer_does(node, serve, course):
    course.add_cbct()
    with serve():
        node.send(course.folder)
        node.case("accumulate", "kept")
    with pacs("PACS", probability_maps=False) as (to, stored):
        with serve(to, routes=[{"pipeline": "accumulate", "approve": True}]):
            node.case("accumulate", "unapproved")
        assert stored == []
        with serve(to.model_copy(update={"port": free_port()})):
            wait_for(lambda: "pending" in node.status()["cases"][0]["reason"], "the deliveries")
        with serve(to, routes=[{"pipeline": "accumulate", "approve": True}]):
            node.case("accumulate", "unapproved")
        assert stored == []
        with serve(to):
            node.case("accumulate", "sent")
    assert names(stored) == ["RTPLAN ACCUM", "RTDOSE ACCUM"]


def test_on_postgresql_the_alert_of_a_result_that_was_deleted_and_computed_again_is_listed(
    node, serve, course, database_server, tmp_path
):
    node.database = database_server.new_database()
    course.add_cbct(StationName="CT1\0old")
    edit(course.folder / "ct", StationName="CT1\0old")
    (goals := tmp_path / "goals.txt").write_text("Cube Dmean < 26 Gy")
    with pacs("PACS") as (to, _), serve(to, routes=[{"pipeline": "accumulate", "goals": goals}], web=node.web):
        node.send(course.folder)
        case, client, series = node.case("accumulate", "sent"), Client(node), course.add_cbct(1)[0].SeriesInstanceUID
        node.send(course.folder / "day_1")
        node.case("accumulate", "sent")
        shutil.rmtree(case["result"])
        client.post(f"/api/cases/{case['id']}/release", json={"exclude": [series]})
        node.case("accumulate", "failed")
        client.post(f"/api/cases/{case['id']}/retry")
        node.case("accumulate", "sent")
        (listed,) = client.json("/api/cases", state="alert", q="zebra")["cases"]
    assert listed["latest_result"] == case["latest_result"]


@contextmanager
def webhook(statuses):
    """It answers with the first of the statuses. Yields its address and the bodies that it took."""
    taken = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["Content-Length"])), statuses[0]
            taken.extend([body.decode()] * (status == 200))
            self.send_response(status)
            self.end_headers()

    with HTTPServer((LOOPBACK, 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://{LOOPBACK}:{listening.server_port}/secret", taken
        finally:
            listening.shutdown()


def test_the_webhook_gets_an_alert_once_after_an_outage_and_a_restart_and_it_names_no_one(
    node, serve, course, tmp_path, caplog
):
    course.add_cbct()
    (goals := tmp_path / "goals.txt").write_text("Zebra_GTV Dmean < 26 Gy")
    with webhook(statuses := [503]) as (url, taken):
        options = {"routes": [{"pipeline": "accumulate", "goals": goals, "approve": True}], "webhook": {"url": url}}
        with serve(**options, web=node.web):
            node.send(course.folder)
            case, client = node.case("accumulate", "unapproved"), Client(node)
            wait_for(lambda: "HTTP 503" in str(client.json("/api/destinations")["problems"]), "the failure")
        statuses[0] = 200
        with serve(**options, web=node.web):
            wait_for(lambda: node.events("notified"), "the webhook")
            course.add_cbct(1, SeriesDescription="bad")
            node.send(course.folder / "day_1")
            assert node.case("accumulate", "held")["latest_result"] == case["latest_result"] | {"current": False}
            assert Client(node).json("/api/cases", state="alert")["total"] == 1
            assert "Earlier result: ALERT" in Client(node).get("/").text
            goals.write_text("Zebra_GTV Dmean 26")
            Client(node).post(f"/api/cases/{case['id']}/retry")
            assert "Line 1 of" in node.case("accumulate", "held")["reason"]
        with pytest.raises(Refusal, match="Line 1 of"), serve(**options):
            pass
    (body,) = map(json.loads, taken)
    assert (body["case"], body["missed"], body["url"]) == (case["id"], 1, f"{node.page}/cases/{case['id']}")
    assert not re.search("|".join([PATIENT_ID, *PATIENT_NAME.split("^"), "2026"]), taken[0] + caplog.text)
    assert "secret" not in caplog.text


def test_the_page_takes_a_free_port_only_in_place_of_its_default_and_can_be_in_tls(
    node, serve, tmp_path, monkeypatch, caplog
):
    authority = trustme.CA()
    authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "web.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    caplog.set_level("INFO", "dicomnode")
    with socket.create_server((LOOPBACK, 0)) as taken, requests.Session() as client:
        client.trust_env, client.verify = False, tmp_path / "ca.pem"
        monkeypatch.setattr(server, "WEB_PORT", port := taken.getsockname()[1])
        with pytest.raises(Refusal, match=r"web\.port"), serve(web={"port": port}):
            pass
        with serve(web={"certificate": pem, "key": pem}):
            (address,) = re.findall(r"web page is at (https://127.0.0.1:\d+)", caplog.text)
            answer = client.post(f"{address}/api/login", json={"token": token_of(node.data, "admin")[0]})
            assert {"Secure", "HttpOnly"} <= set(answer.headers["Set-Cookie"].split("; "))
