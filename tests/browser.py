"""The node's page, in headless Chromium and over plain HTTP."""

import os
from contextlib import contextmanager

import requests
from playwright.sync_api import expect, sync_playwright

from dicomnode.node.tokens import token_of
from tests.real_data import program

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def browsing(address):
    """Yields a page. No console error and no request to another address may occur in it."""
    faults = []
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET, env=os.environ)
        page = browser.new_page(viewport={"width": 1360, "height": 900}, base_url=address)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda r: r.url.startswith((f"{address}/", "data:")) or faults.append(f"left for {r.url}"))
        page.on("dialog", lambda box: box.accept() if box.type == "confirm" else faults.append(box.message))
        yield page
        browser.close()
    assert faults == [], faults


def log_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_role("button", name="Log out")).to_be_visible()


class Client(requests.Session):
    def __init__(self, node, name="admin"):
        super().__init__()
        self.trust_env, self.address = False, node.page
        if name:
            self.headers["Authorization"] = f"Bearer {token_of(node.data, name)[0]}"

    def request(self, method, url, **options):
        return super().request(method, self.address + url, **options | {"allow_redirects": False})

    def json(self, url, **query):
        answer = self.get(url, params=query)
        assert answer.status_code == 200, answer.text
        return answer.json()
