"""What the checks of the page work with: scripted models, their servers, and a browser's tab."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import scripted_model
from playwright.sync_api import Browser, ConsoleMessage, Page, Request, expect

from serving import Server, started

ROOT = Path(__file__).parents[2]
DESKTOP: dict[str, Any] = {"viewport": {"width": 1440, "height": 860}}
PHONE: dict[str, Any] = {
    "viewport": {"width": 375, "height": 667},
    "device_scale_factor": 2,
    "is_mobile": True,
    "has_touch": True,
}

# A message with this word gets an answer that never ends.
ENDLESS = "forever"
CUE = "<|endless|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    f"{{% if '{ENDLESS}' in messages[-1].content %}}{CUE}{{% endif %}}{{% endif %}}"
)
REASONING = "The user <i>wants</i> a tour."
MARKUP = '<script>document.title = "run"</script><img src=/x onerror="document.title = 1"><b>bold</b>'
CODE = 'if a < b:\n    print("</code> **not bold**")'
ANSWER = [
    "## A tour\n\nSome **strong",
    " and *nested***, `code`, and snake_case_names.\n\n",
    MARKUP + "\n\n",
    "[A link](https://example.invalid/a), [a trap](javascript:alert(1)) and ",
    "![an image](https://example.invalid/pixel.png)\n\n",
    "1. One\n   - Within\n2. Two\n\n> Quoted\n\n",
    "| Tier | GB/s |\n|---|--:|\n| RAM | 80 |\n\n",
    "```python\n",
    CODE,
    "\n```",
]
# The layers and the experts in each, by the model's name.
SHAPES = {"small": (6, 32), "other": (3, 8), "dense": (1, 0), "huge": (66, 384)}


def write_models(folder: Path) -> None:
    usual = ["<think>", REASONING, "</think>", *ANSWER]
    endless = ["On", " and", " on.", "\n\n"]
    for name, (layers, experts) in SHAPES.items():
        path = folder / f"{name}.gguf"
        scripted_model.write(
            path, TEMPLATE, usual, CUE, endless, repeats=True, layers=layers, experts=experts
        )


@contextmanager
def frozen(server: Server) -> Iterator[None]:
    """The server takes connections meanwhile, but answers none."""
    os.kill(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


def fetch(server: Server, path: str) -> Any:
    with server.call(path) as response:
        return json.load(response)


@dataclass
class Tab:
    page: Page
    origin: str
    # The bodies of its chat requests.
    requests: list[Any] = field(default_factory=list)
    # Its uncaught errors, its violations of the content security policy, and its requests to other sites.
    faults: list[str] = field(default_factory=list)

    def watch(self) -> None:
        self.page.on("request", lambda request: self.note_request(request))
        self.page.on("console", lambda message: self.note_message(message))
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))

    def note_request(self, request: Request) -> None:
        if not request.url.startswith(f"{self.origin}/") or request.resource_type == "image":
            self.faults.append(request.url)
        if request.url.endswith("/chat/completions"):
            self.requests.append(request.post_data_json)

    def note_message(self, message: ConsoleMessage) -> None:
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.faults.append(message.text)

    def send(self, text: str) -> None:
        self.page.fill("#message", text)
        self.page.click("#send")

    def wait_for_end(self) -> None:
        expect(self.page.locator("#stop")).to_be_hidden(timeout=300_000)

    def ask(self, text: str) -> None:
        self.send(text)
        self.wait_for_end()
        expect(self.page.locator("#error")).to_be_empty()

    def sent(self, role: str) -> list[str]:
        """The messages of one role in the last request."""
        return [message["content"] for message in self.requests[-1]["messages"] if message["role"] == role]

    def expect_questions(self, *texts: str) -> None:
        expect(self.page.locator(".user .text")).to_have_text(list(texts))

    def set_hidden(self, is_hidden: bool) -> None:
        """A headless browser hides no tab, so the page is only told that it does."""
        self.page.evaluate(
            """(value) => {
              Object.defineProperty(document, "hidden", { value, configurable: true });
              document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )


@dataclass
class Rig:
    preheat: Path
    models: Path
    browser: Browser
    screenshots: Path | None
    uses_working_files: bool

    def serve(
        self, model: str, flags: str = "", port: int = 0, cards: str = ""
    ) -> AbstractContextManager[Server]:
        """`model` is a name in SHAPES or a path, and is empty for a router. `cards` are fake ones' sizes."""
        path = self.models / f"{model}.gguf" if model in SHAPES else model
        source = ["-m", path] if model else ["--models-dir", self.models]
        start = [ROOT / "scripts/fake-gpus", cards] if cards else []
        devices = [] if cards else ["-dev", "none"]
        usual = ["--no-profile", "--temp", 0, "-c", 4096, "-t", 2]
        return started(*start, self.preheat, "serve", *source, *devices, *usual, *flags.split(), port=port)

    @contextmanager
    def tab(self, server: Server, **options: Any) -> Iterator[Tab]:
        """A tab in a browser with empty storage. It must end without a fault."""
        permissions = ["clipboard-read", "clipboard-write"]
        with self.browser.new_context(**(DESKTOP | options), permissions=permissions) as context:
            if self.uses_working_files:
                folder = ROOT / "src/server/page"
                context.route(
                    "**/page/*", lambda route: route.fulfill(path=folder / Path(route.request.url).name)
                )
            tab = Tab(context.new_page(), server.url)
            tab.watch()
            tab.page.goto(f"{server.url}/")
            try:
                yield tab
            finally:
                assert not tab.faults, tab.faults

    def shoot(self, tab: Tab, name: str) -> None:
        if self.screenshots:
            tab.page.screenshot(path=self.screenshots / f"{name}.png")
