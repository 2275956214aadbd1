"""Headless Chromium, driven through its debugging pipe. It can reach nothing but loopback."""

import base64
import contextlib
import json
import os
import socket
import subprocess

from .programs import TIMEOUT, until
from .services import installed


class Browser(contextlib.AbstractContextManager):
    def __init__(self, profile):
        flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--hide-scrollbars",
            "--remote-debugging-pipe",
            f"--user-data-dir={profile}",
        ]
        self._pipe, theirs = socket.socketpair()
        self._pipe.settimeout(TIMEOUT)
        # Chromium reads from descriptor 3 and writes to 4.
        command = [
            "sh",
            "-c",
            'exec "$@" 3<&0 4<&0 </dev/null',
            "sh",
            installed("chromium"),
            *flags,
        ]
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs, stderr=subprocess.DEVNULL, start_new_session=True
            )
        self._unread = b""
        self._session = {}
        self.notices = []
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Network", "Runtime", "Log"):
            self._call(f"{domain}.enable")

    def _call(self, method, **parameters):
        request = {"id": 1, "method": method, "params": parameters} | self._session
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        while True:
            while b"\0" not in self._unread:
                data = self._pipe.recv(1 << 20)
                assert data, "Chromium has exited"
                self._unread += data
            text, _, self._unread = self._unread.partition(b"\0")
            if "id" in (message := json.loads(text)):
                return message["result"]
            self.notices.append(message)

    def open(self, url):
        self._call("Page.navigate", url=url)

    def evaluate(self, script):
        return self._call("Runtime.evaluate", expression=script, returnByValue=True)["result"].get(
            "value"
        )

    def texts(self, selector):
        """Waits until something matches."""
        script = f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)"
        return until(lambda: self.evaluate(script))

    def screenshot(self, file, width, height):
        self._call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        file.write_bytes(base64.b64decode(self._call("Page.captureScreenshot")["data"]))

    def __exit__(self, *_):
        os.killpg(self._process.pid, 9)
        self._process.wait()
        self._pipe.close()
