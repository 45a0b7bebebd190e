#!/usr/bin/env python3
"""Check the server's page in headless Chromium, on scripted models.

It needs `pip install playwright gguf`, chromium on the PATH or in $CHROMIUM, and a C++ compiler for the
fake GPUs.
"""

import argparse
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
from page_rig import ANSWER, CODE, ENDLESS, MARKUP, PHONE, REASONING, Rig, Tab, fetch, frozen, write_models
from playwright.sync_api import expect, sync_playwright

from serving import Server

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

# Points at each part of the map. For each expert that the page then names, it gives the tier that the page
# names, and the tier whose colour in the legend is nearest to that under the pointer.
READ_MAP = """() => {
  const canvas = document.getElementById("map"), box = canvas.getBoundingClientRect();
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const legend = [...document.querySelectorAll("#tiers i")]
    .map((swatch) => getComputedStyle(swatch).backgroundColor.match(/\\d+/g));
  const step = Math.max(3, Math.floor(box.width / 100 - 2));
  const found = {};
  for (let y = 1; y < canvas.height; y += step) {
    for (let x = 1; x < canvas.width; x += step) {
      const at = 4 * (y * canvas.width + x);
      if (data[at + 3] === 0) continue;
      canvas.parentNode.onpointermove({ clientX: box.left + x, clientY: box.top + y });
      const [, expert, layer, name] =
        document.getElementById("pointed").textContent.match(/(\\d+) of layer (\\d+): (\\w+)/);
      const distance = (colour) => Math.hypot(...colour.map((part, index) => part - data[at + index]));
      const distances = legend.map(distance);
      found[`${layer} ${expert}`] = [name, distances.indexOf(Math.min(...distances))];
    }
  }
  return found;
}"""

# The HTML that the page's Markdown makes of a text, both at once and as it arrives, and the time it took.
RENDER = """async (text) => {
  const { MarkdownView } = await import("./page/markdown.js");
  const [whole, streamed] = [new MarkdownView(), new MarkdownView()];
  const start = performance.now();
  whole.show(text);
  const milliseconds = performance.now() - start;
  for (let end = 0; end < Math.min(text.length, 300); end += 1) streamed.show(text.slice(0, end));
  streamed.show(text);
  return [whole.node.innerHTML, streamed.node.innerHTML, milliseconds];
}"""


def expect_map(tab: Tab, server: Server) -> None:
    """Each expert can be pointed at, and has the name and the colour of its tier in /residency."""
    residency = fetch(server, "/residency")
    tiers = residency["tiers"]
    legend = [re.compile(f"^{tier['name']}: {tier['experts']:,} ") for tier in tiers]
    expect(tab.page.locator("#tiers li")).to_have_text(legend)
    # The page asks again only once it has drawn the last answer.
    for _ in range(2):
        tab.page.wait_for_event("request", lambda request: "/residency" in request.url)
    expected = {
        f"{layer['block']} {expert}": [tiers[tier]["name"], tier]
        for layer in residency["layers"]
        for expert, tier in enumerate(layer["tiers"])
    }
    drawn = tab.page.evaluate(READ_MAP)
    wrong = [place for place in expected if drawn.get(place) != expected[place]]
    assert not wrong, f"{len(wrong)} of {len(expected)} experts are drawn wrongly, such as {wrong[0]}"


def time_shares(tab: Tab) -> dict[str, int]:
    expect(tab.page.locator("#time-total")).to_contain_text("the latest work")
    entries = (text.rsplit(" ", 1) for text in tab.page.locator("#time-legend li").all_inner_texts())
    shares = {name: int(share.removesuffix("%")) for name, share in entries}
    assert 97 <= sum(shares.values()) <= 103, shares
    return shares


def check_reply(rig: Rig) -> None:
    """Markdown is shown, HTML and script stay text, reasoning is folded, and code can be copied."""
    with rig.serve("small") as server, rig.tab(server) as tab:
        page = tab.page
        tab.ask(MARKUP)
        tab.expect_questions(MARKUP)
        text = page.locator(".assistant .text")
        expect(text).to_contain_text(MARKUP)
        assert page.locator("#messages :is(script, img, b, i)").count() == 0 and page.title() == "preheat"
        shown = {
            "h4": "A tour",
            "strong em": "nested",
            "ol ul": "Within",
            "blockquote": "Quoted",
            "th": "Tier",
        }
        for selector, words in shown.items():
            expect(text.locator(selector).first).to_have_text(words)
        addresses = [link.get_attribute("href") for link in text.locator("a").all()]
        assert addresses == ["https://example.invalid/a", "https://example.invalid/pixel.png"], addresses
        expect(page.locator(".ending")).to_be_hidden()
        rig.shoot(tab, "reply")

        expect(page.get_by_text(REASONING)).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.get_by_text(REASONING)).to_be_visible()
        for place, copied in [(".code", CODE), (".assistant footer", "".join(ANSWER))]:
            page.locator(place).get_by_role("button", name="Copy").click()
            expect(page.locator(place)).to_contain_text("Copied")
            assert page.evaluate("navigator.clipboard.readText()") == copied
            # As on another machine's browser, without HTTPS.
            page.evaluate("() => { navigator.clipboard.writeText = undefined; }")
        refusal = (
            "() => { try { document.body.innerHTML = '<b></b>'; } catch (error) { return error.name; } }"
        )
        assert page.evaluate(refusal) == "TypeError"
        page.wait_for_timeout(200)
        assert all("TrustedHTML" in fault for fault in tab.faults), tab.faults
        tab.faults.clear()


def check_markdown(rig: Rig) -> None:
    """Markdown's corners, and texts that are made to be slow or deep."""
    unchanged = ["2 * 3 * 4", "2*3*4 and a**2 + b**2", "a_b_c", "**open", r"\(a_1 * b_2\) and $x_{1}+y_{2}$"]
    unchanged += ["[a](data:text/html,x) [b](JavaScript:x) [c](//example.invalid) [d](/models)"]
    cases = {text: f"<p>{text}</p>" for text in unchanged} | {
        "***a** b* ~~c~~ _d_": "<p><em><strong>a</strong> b</em> <del>c</del> <em>d</em></p>",
        "**注意：**这里": "<p><strong>注意：</strong>这里</p>",
        "**$5** or **$6**": "<p><strong>$5</strong> or <strong>$6</strong></p>",
        r"\*a\* `` `*b*` ``": "<p>*a* <code>`*b*`</code></p>",
        "3. a\n\n4. b\n  - c\nd": (
            '<ol start="3"><li><p>a</p></li><li><p>b</p><ul><li><p>c</p></li></ul></li></ol><p>d</p>'
        ),
        "a\n# b\n---\n> c\n> > d": (
            "<p>a</p><h3>b</h3><hr><blockquote><p>c</p><blockquote><p>d</p></blockquote></blockquote>"
        ),
    }
    parts = {
        "````md\n```\na\n```\n````": "<code>```\na\n```</code>",
        "- a\n  ```\n  b\n\n   c": "<code>b\n\n c</code></pre></div></li>",
        "- a\n\t- b\n\t\t- c": "<p>b</p><ul><li><p>c</p>",
        "a | b\n--|--\n`c\\|d` | e": "<td><code>c|d</code></td><td>e</td>",
        "(see https://example.invalid/a_(b)_c).": ">https://example.invalid/a_(b)_c</a>).",
    }
    awkward = [
        "> ",
        "- ",
        "*a ",
        "*a* ",
        "[",
        "[a](",
        "`a``",
        "`",
        " ",
        "|",
        "\\[",
        "$a ",
        "http://.",
        "\n",
        "-",
    ]
    with rig.serve("dense") as server, rig.tab(server) as tab:
        for text in [*cases, *parts, *(piece * 20_000 + "x" for piece in awkward)]:
            whole, streamed, milliseconds = tab.page.evaluate(RENDER, text)
            assert whole == streamed == cases.get(text, whole) and parts.get(text, "") in whole, (
                text[:80],
                whole[:300],
            )
            assert milliseconds < 3000, (text[:80], milliseconds)


def check_history(rig: Rig) -> None:
    """Chats, their system prompts and drafts survive a reload, and two tabs do not overwrite each other."""
    with rig.serve("small") as server, rig.tab(server) as tab:
        page = tab.page
        page.get_by_text("System prompt").click()
        page.fill("#system", "Be brief.")
        tab.ask("One")
        page.click("#new-chat")
        page.fill("#system", "")
        tab.ask("Two")
        assert (tab.sent("system"), tab.sent("user")) == ([], ["Two"])
        page.get_by_role("button", name="One", exact=True).click()
        page.fill("#message", "Half a thought")
        page.reload()
        tab.expect_questions("One")
        expect(page.locator("#message")).to_have_value("Half a thought")
        tab.ask("Three")
        assert (tab.sent("system"), tab.sent("user")) == (["Be brief."], ["One", "Three"])
        assert tab.sent("assistant") == ["".join(ANSWER)]
        assert tab.requests[-1]["messages"][2]["reasoning_content"] == REASONING

        page.get_by_role("button", name="Retry").click()
        tab.wait_for_end()
        assert len(tab.requests) == 4 and tab.requests[-1] == tab.requests[-2]
        expect(page.locator(".assistant")).to_have_count(2)
        page.get_by_role("button", name="Edit").click()
        tab.expect_questions("One")
        expect(page.locator("#message")).to_have_value("Three")

        second = Tab(page.context.new_page(), server.url)
        second.page.goto(server.url)
        second.page.click("#new-chat")
        second.ask("Four")
        expect(page.locator("#chats .title")).to_have_text(["Four", "One", "Two"])
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Delete Two").click()
        page.evaluate("localStorage.setItem('preheat.chat.damaged', '{\"messages\": 1')")
        page.reload()
        for each in (page, second.page):
            expect(each.locator("#chats .title")).to_have_text(["Four", "One"])

        page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
        tab.ask("Five")
        expect(page.locator("#error")).to_be_empty()
        expect(page.locator("#storage")).to_contain_text("will not survive a reload")


def check_sending(rig: Rig) -> None:
    """After a double click, an early Stop, or Enter during an answer, the model gets what is shown."""
    with rig.serve("small") as server, rig.tab(server) as tab:
        page = tab.page
        expect(page.locator("#state")).to_have_text("ready")
        with frozen(server):
            page.fill("#message", "One")
            page.dblclick("#send")
            page.fill("#message", "Two")
            page.press("#message", "Enter")
            expect(page.locator("#stop")).to_be_visible()
        tab.wait_for_end()
        assert len(tab.requests) == 1
        expect(page.locator(".assistant .code")).to_be_visible()
        expect(page.locator("#message")).to_have_value("Two")

        with frozen(server):
            page.press("#message", "Enter")
            tab.expect_questions("One", "Two")
            page.click("#stop")
            tab.expect_questions("One")
            expect(page.locator("#message")).to_have_value("Two")
            page.get_by_role("button", name="Retry").click()
            page.click("#stop")
            expect(page.locator(".assistant .code")).to_be_visible()
        tab.ask("Three")
        tab.expect_questions(*tab.sent("user"))
        assert tab.sent("user") == ["One", "Three"]


def check_endings(rig: Rig) -> None:
    """An answer that hit the limit is marked. An error is in view, with the text back in the field."""
    with rig.serve("small", "-n 80") as server, rig.tab(server) as tab:
        page = tab.page
        tab.ask(f"Go on {ENDLESS}")
        expect(page.locator(".ending")).to_contain_text("Cut off")
        page.keyboard.type("Several lines make the field grow. " * 8)
        expect(page.locator(".assistant footer")).to_be_in_viewport(ratio=1)
        assert page.locator("#message").evaluate("(field) => field.scrollHeight === field.clientHeight")
        long_text = "Too long. " * 500
        tab.send(long_text)
        expect(page.locator("#error")).to_contain_text("the context holds 4,096")
        expect(page.locator("#error")).to_be_in_viewport(ratio=1)
        expect(page.locator("#message")).to_have_value(long_text)
        tab.expect_questions(f"Go on {ENDLESS}")
        rig.shoot(tab, "error")


def check_long_answer(rig: Rig) -> None:
    """A reader who scrolls up stays there. An answer that is stopped, reloaded or lost is marked."""
    with rig.serve("huge", "-c 32768 -np 1") as server, rig.tab(server) as tab:
        page = tab.page
        log, paragraphs = page.locator("#log"), page.locator(".assistant").last.locator(".text p")
        tab.send(ENDLESS)
        expect(paragraphs.nth(30)).to_be_attached()
        expect(paragraphs.first).not_to_be_in_viewport()
        log.hover()
        page.mouse.wheel(0, -100_000)
        expect(paragraphs.first).to_be_in_viewport()
        expect(paragraphs.nth(paragraphs.count() + 5)).to_be_attached()
        expect(paragraphs.first).to_be_in_viewport()
        page.click("#latest")
        expect(paragraphs.nth(paragraphs.count() + 5)).to_be_attached()
        page.keyboard.press("Escape")
        expect(page.locator(".ending")).to_contain_text("Stopped")
        expect(page.locator(".ending")).to_be_in_viewport()
        shown = paragraphs.all_inner_texts()

        for ending in (page.reload, lambda: os.kill(server.pid, signal.SIGKILL)):
            page.fill("#message", ENDLESS)
            page.press("#message", "Enter")
            expect(page.locator("[aria-busy=true] .text p").first).to_be_attached()
            assert tab.sent("assistant")[0].strip().split("\n\n") == shown
            ending()
            expect(page.locator(".ending").last).to_contain_text("Interrupted")
            expect(paragraphs.first).to_contain_text("On")
        expect(page.locator("#error")).to_have_text("The server does not answer.")


def check_outage(rig: Rig) -> None:
    """A server that hangs or stops gets a banner. One that restarts with another model is noticed."""

    def expect_outage(is_out: bool) -> None:
        expect(page.locator("#banner")).to_be_visible(visible=is_out)
        expect(page.locator("#state")).to_have_text("unavailable" if is_out else "ready")
        expect(page.locator("#figures")).to_have_css("opacity", "0.35" if is_out else "1")

    with rig.serve("small", "-a first") as server, rig.tab(server) as tab:
        page = tab.page
        tab.ask("One")
        with frozen(server):
            expect_outage(True)
        expect_outage(False)

        tab.set_hidden(True)
        os.kill(server.pid, signal.SIGTERM)
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
        with rig.serve("other", "-a second -c 2048", server.port) as second:
            tab.set_hidden(False)
            expect(page.locator("#model")).to_have_value("second")
            expect(page.locator("#shape")).to_contain_text("context 2,048")
            expect_map(tab, second)

        expect_outage(True)
        expect(page.locator("#banner")).to_contain_text("The server does not answer")
        tab.send("Two")
        expect(page.locator("#error")).to_have_text("The server does not answer.")
        expect(page.locator("#message")).to_have_value("Two")
        rig.shoot(tab, "outage")
        with rig.serve("dense", "-a third", server.port):
            expect_outage(False)
            expect(page.locator("#model")).to_have_value("third")
            expect(page.locator("#map")).to_be_hidden()
            tab.ask("Two")
            assert tab.sent("user") == ["One", "Two"]


def check_key(rig: Rig) -> None:
    """The page asks for a key, and says when one is wrong. It works under a prefix."""
    with rig.serve("small", "--api-key sesame --api-prefix /llm") as server, rig.tab(server) as tab:
        page = tab.page
        expect(page.locator("#problem")).to_have_text("This server needs an API key.")
        for key in ("barley", "ключ"):
            page.keyboard.type(key)
            page.keyboard.press("Enter")
            expect(page.locator("#problem")).to_have_text("That key is wrong.")
        rig.shoot(tab, "key")
        page.keyboard.type("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#banner")).to_be_hidden()
        page.reload()
        tab.ask("One")


def check_router(rig: Rig) -> None:
    """Choosing a model does not load it. A message or the button does, and the choice survives a reload."""
    with rig.serve("") as server, rig.tab(server) as tab:
        page = tab.page
        expect(page.locator("#model option")).to_have_text(["dense", "huge", "other", "small"])
        page.select_option("#model", "small")
        expect(page.locator("#state")).to_have_text("not loaded")
        tab.ask("One")
        expect(page.locator("#map-shape")).to_contain_text("32 in each of 6 layers")
        page.select_option("#model", "other")
        expect(page.locator("#map")).to_be_hidden()
        rig.shoot(tab, "router")
        page.click("#load")
        expect(page.locator("#map-shape")).to_contain_text("8 in each of 3 layers")
        page.reload()
        expect(page.locator("#model option")).to_have_text(
            ["dense", "huge", "other (loaded)", "small (loaded)"]
        )
        tab.ask("Two")
        assert [request["model"] for request in tab.requests] == ["small", "other"]
        expect(page.locator(".assistant footer small")).to_have_text(
            [re.compile("^small"), re.compile("^other")]
        )


def check_gpus(rig: Rig) -> None:
    """Two fake cards, RAM and the disk each hold experts, and each has its share of time and of memory."""
    flags = "--expert-vram 120K --expert-ram 300K"
    with rig.serve("small", flags, cards="256M,256M") as server, rig.tab(server, color_scheme="dark") as tab:
        tab.ask("A long prompt has experts cross the link. " * 8)
        residency = fetch(server, "/residency")
        assert [tier["experts"] > 0 for tier in residency["tiers"]] == [True] * 4
        expect_map(tab, server)
        shares = time_shares(tab)
        assert list(shares) == ["CPU compute", "GPU compute", "link", "disk", "other"]
        seconds = residency["seconds"]
        for part, share in zip(["cpu", "gpu", "link", "disk"], shares.values(), strict=False):
            assert seconds[part] > 0 and abs(100 * seconds[part] / seconds["total"] - share) <= 1, seconds
        expect(tab.page.locator("#memory b")).to_have_text(["CUDA0", "CUDA1", "RAM"])
        rig.shoot(tab, "gpus")


def check_many_experts(rig: Rig) -> None:
    """Each of 25,344 experts is on the map. The memory in use is the kernel's count."""
    with rig.serve("huge", "--expert-ram 40M") as server, rig.tab(server) as tab:
        page = tab.page
        tab.ask("One")
        assert all(tier["experts"] > 1000 for tier in fetch(server, "/residency")["tiers"])
        expect_map(tab, server)
        assert list(time_shares(tab)) == ["compute", "disk", "other"]
        page.focus("#map-frame")
        for key in ["Home", "End", "ArrowLeft", *["ArrowDown"] * 70]:
            page.keyboard.press(key)
        expect(page.locator("#pointed-aloud")).to_contain_text("Expert 382 of layer 65")
        expect(page.locator("#cursor")).to_be_in_viewport()
        rig.shoot(tab, "many-experts")

        shown = re.search(r"([\d.]+) MiB in use, .* planned", page.inner_text("#memory"))
        resident = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())
        assert shown and resident and abs(float(shown[1]) * 1024 / int(resident[1]) - 1) < 0.1, (
            shown,
            resident,
        )


def check_keyboard(rig: Rig) -> None:
    """The keyboard alone holds a chat, and reaches each control, which has a name."""
    with rig.serve("small") as server, rig.tab(server) as tab:
        page = tab.page
        expect(page.locator("#message")).to_be_focused()
        page.keyboard.type("One")
        page.keyboard.press("Shift+Enter")
        page.keyboard.type("Two")
        page.keyboard.press("Enter")
        expect(page.locator("#announcement")).to_contain_text("A tour Some strong and nested")
        assert tab.sent("user") == ["One\nTwo"]
        expect(page.locator("#plan-fold")).to_be_visible()
        controls = page.locator(":is(a, button, select, summary, textarea, [tabindex]):visible")
        for _ in range(controls.count() + 3):
            page.keyboard.press("Tab")
            page.evaluate("document.activeElement.dataset.reached = true")
        expect(controls.and_(page.locator(":not([data-reached])"))).to_have_count(0)
        tree = page.locator("body").aria_snapshot()
        assert not re.findall(r"- (?:button|textbox|combobox|link|region|application)(?! \")", tree), tree


def check_phone(rig: Rig) -> None:
    """The field stays in view, nothing is wider than the screen, and the map is one tap away."""
    with rig.serve("huge", "--expert-ram 40M") as server:
        for scheme in ("light", "dark"):
            with rig.tab(server, **PHONE, color_scheme=scheme) as tab:
                page = tab.page
                expect(page.locator("#message")).to_be_in_viewport(ratio=1)
                tab.ask("x" * 100)
                expect(page.locator("#message")).to_be_in_viewport(ratio=1)
                views = {"Experts": "#map", "History": "#chats .title", "Chat": ".assistant footer"}
                for view, part in views.items():
                    page.get_by_role("button", name=view, exact=True).tap()
                    expect(page.locator(part)).to_be_in_viewport()
                    if view == "Experts":
                        expect(page.locator("#map-shape")).to_contain_text("384 in each of 66 layers")
                        page.locator("#map").tap(position={"x": 1, "y": 1})
                        expect(page.locator("#pointed")).to_contain_text("Expert 0 of layer 0")
                    widths = "parts => parts.map((part) => part.scrollWidth)"
                    assert max(page.locator("html, #log, #panel").evaluate_all(widths)) == 375
                    rig.shoot(tab, f"phone-{view.lower()}-{scheme}")


def show_granite(rig: Rig, model: str) -> None:
    """The picture for the docs, with the model partly in memory."""
    flags = "--expert-ram 400M --ram 2G -n 400 -a granite-3.1-1b-a400m"
    with rig.serve(model, flags) as server, rig.tab(server, color_scheme="dark") as tab:
        tab.ask("In two sentences, how does a heat pump work?")
        tab.page.click("#new-chat")
        tab.ask("Write a short Python function that converts Fahrenheit to Celsius, and show one call.")
        expect_map(tab, server)
        assert time_shares(tab)["disk"] > 0
        rig.shoot(tab, "dashboard")


def main() -> None:
    if not __debug__:
        sys.exit("these checks are assertions, which `python -O` leaves out")
    checks = {
        name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preheat", type=Path)
    parser.add_argument(
        "--only", nargs="*", choices=checks, default=list(checks), help="run only these checks"
    )
    parser.add_argument("--screenshots", type=Path, metavar="FOLDER")
    parser.add_argument("--granite", metavar="FILE", help="also chat with this real model, for dashboard.png")
    parser.add_argument(
        "--working-files",
        action="store_true",
        help="take scripts and styles from the source, and save a build",
    )
    arguments = parser.parse_args()
    program = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or sys.exit("chromium is not on the PATH")
    )
    expect.set_options(timeout=30_000)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        write_models(Path(folder))
        os.environ["PREHEAT_CACHE"] = f"{folder}/cache"
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        rig = Rig(arguments.preheat, Path(folder), browser, arguments.screenshots, arguments.working_files)
        for name in arguments.only:
            start = time.monotonic()
            checks[name](rig)
            print(f"{name} passed in {time.monotonic() - start:.0f} s", flush=True)
        if arguments.granite:
            show_granite(rig, arguments.granite)


if __name__ == "__main__":
    main()
