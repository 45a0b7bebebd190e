#!/usr/bin/env python3
"""The page in headless Chromium: page.py SCREENSHOT.png COMMAND..., with the server's command line.

It needs `pip install playwright`, and chromium on the PATH or in $CHROMIUM.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
from serving import Server, started

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# For each expert, whether the middle of its cell on the map is more red than blue.
WARM_CELLS = """([rows, columns]) => {
  const canvas = document.getElementById("map"), { width, height } = canvas;
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
  const at = (row, column) =>
    4 * (Math.floor((row + 0.5) * height / rows) * width + Math.floor((column + 0.5) * width / columns));
  return Array.from({ length: rows }, (_, row) =>
    Array.from({ length: columns }, (_, column) => data[at(row, column)] > data[at(row, column) + 2]));
}"""


def send(page: Page, text: str) -> None:
    page.fill("#message", text)
    page.click("#send")
    expect(page.locator("#log .user").last).to_have_text(text)
    expect(page.locator("#send")).to_have_text("Send", timeout=300_000)
    expect(page.locator("#log .assistant").last).not_to_be_empty()


def check(page: Page, server: Server, screenshot: str) -> None:
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(server.url) or errors.append(request.url))
    page.goto(server.url)
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#plan")).to_contain_text("KV cache")

    send(page, MARKUP)
    assert page.locator("#log p *").count() == 0 and page.title() == "preheat"
    page.click("#clear")
    send(page, "In two sentences, how does a heat pump work?")
    page.wait_for_timeout(1500)
    expect(page.locator("#figures")).to_contain_text(re.compile(r"\d tok/s"))

    with server.call("/residency") as response:
        tiers = [layer["tiers"] for layer in json.load(response)["layers"]]
    drawn = page.evaluate(WARM_CELLS, [len(tiers), len(tiers[0])])
    assert drawn == [[tier == 1 for tier in row] for row in tiers], "the map differs from /residency"
    page.hover("#map")
    expect(page.locator("#pointed")).to_contain_text("recent uses")
    page.screenshot(path=screenshot, full_page=True)
    assert not errors, errors


def main() -> None:
    if not __debug__:
        sys.exit("these checks are assertions, which `python -O` leaves out")
    screenshot, *command = sys.argv[1:]
    program = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or sys.exit("chromium is not on the PATH")
    )
    with started(*command, "-dev", "none", "-n", 96, "--temp", 0) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        check(browser.new_page(viewport={"width": 1280, "height": 800}), server, screenshot)
    print("the page passed")


if __name__ == "__main__":
    main()
