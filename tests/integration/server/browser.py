"""Headless Chromium, driven over its DevTools pipe."""

import base64
import itertools
import json
import os
import subprocess
from contextlib import contextmanager

from tests.integration.server.support import wait_until

_CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe --window-size=1280,900"
)


class Browser:
    def __init__(self, process):
        self._process, self._message_ids, self._session = process, itertools.count(1), {}
        self._messages = self._read_messages()
        self.requests, self.console_errors = [], []
        target = self._send_command("Target.createTarget", url="about:blank")["targetId"]
        self._session = self._send_command("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Network", "Log"):
            self._send_command(f"{domain}.enable")

    def open(self, url):
        self._navigate(f"location.href = {json.dumps(url)}")

    def go_back(self):
        """Go back one page. `_navigate` would time out: the back/forward cache restores a page with its variables."""
        is_loaded = "document.readyState == 'complete' && !document.documentElement.hidden"
        self.evaluate("window.isPreviousPage = true; history.back()")
        wait_until(lambda: self.evaluate(f"!window.isPreviousPage && {is_loaded}"), 30)

    def click(self, text):
        element = f"[...document.querySelectorAll('a, button')].find(e => e.innerText == {json.dumps(text)})"
        self._navigate(f"{element}.click()")

    def type(self, name, text):
        self.evaluate(f"document.querySelector('[name={name}]').value = {json.dumps(text)}")

    def get_texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.innerText)")

    def capture_screenshot(self):
        return base64.b64decode(self._send_command("Page.captureScreenshot")["data"])

    def evaluate(self, expression):
        response = self._send_command("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in response, response
        return response.get("result", {}).get("value")

    def _navigate(self, action):
        self.evaluate(f"window.isStalePage = true; {action}")
        wait_until(lambda: self.evaluate("!window.isStalePage && document.readyState == 'complete'"))

    def _send_command(self, method, **params):
        message = {"id": next(self._message_ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        for response in self._messages:
            if response.get("id") == message["id"]:
                return response.get("result", {})  # absent during a navigation
            if response.get("method") == "Network.requestWillBeSent":
                self.requests.append(response["params"]["request"]["url"])
            if response.get("method") == "Log.entryAdded" and response["params"]["entry"]["level"] == "error":
                self.console_errors.append(response["params"]["entry"]["text"])
        raise AssertionError("Chromium closed the DevTools pipe")

    def _read_messages(self):
        buffer = b""
        while chunk := self._process.stdout.read(2**16):
            *messages, buffer = (buffer + chunk).split(b"\0")
            yield from map(json.loads, messages)


@contextmanager
def launch_chromium(executable, profile_directory):
    flags = [
        *_CHROMIUM_FLAGS.split(),
        f"--user-data-dir={profile_directory}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    # The pipe is on descriptors 3 and 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", executable, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
