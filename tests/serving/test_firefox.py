"""The page's main path in a stock Firefox, through its own Marionette protocol."""

import json
import socket
import subprocess

import pytest
from drawing import bscan, fundus, save
from servers import free_port, program, running, wait_for
from stations import parse_csv


class Marionette:
    """A message is its length, a colon, and JSON. The commands are WebDriver's."""

    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.send("NewSession")

    def send(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error
        return result and result.get("value")

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))

    def evaluate(self, expression):
        return self.send("ExecuteScript", script=f"return {expression}", args=[])

    def wait_for_text(self, selector, text):
        query = f"document.querySelector({selector!r})?.textContent ?? ''"
        wait_for(lambda: text in self.evaluate(query))

    def find(self, selector):
        (reference,) = self.send("FindElement", using="css selector", value=selector).values()
        return reference

    def click(self, selector):
        self.send("ElementClick", id=self.find(selector))

    def type(self, text):
        keys = [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        self.send("PerformActions", actions=[{"type": "key", "id": "keys", "actions": keys}])


@pytest.fixture
def firefox(tmp_path):
    port, profile = free_port(), tmp_path / "profile"
    preferences = {
        "marionette.port": port,
        "network.dns.disabled": True,  # it must reach nothing but the page
        "network.proxy.type": 0,
        "browser.download.folderList": 2,
        "browser.download.dir": str(tmp_path),
    }
    profile.mkdir()
    lines = [f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in preferences.items()]
    (profile / "user.js").write_text("".join(lines))
    command = [program("firefox-esr"), "--headless", "--marionette", "--profile", profile]
    with (
        running(command, port, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        socket.create_connection(("127.0.0.1", port), timeout=120) as connection,
        connection.makefile("rwb") as stream,
    ):
        yield Marionette(stream)


def test_from_choosing_files_to_the_referral_list(station, firefox, tmp_path):
    def opened(name):
        firefox.wait_for_text("#case[aria-busy=false]:has([data-state=shown]) #name", name)

    def drawn(canvas):
        pixels = "c.getContext('2d').getImageData(0, 0, c.width, c.height).data"
        return firefox.evaluate(
            f"(c => {pixels}.some(Boolean))(document.querySelector('{canvas}'))"
        )

    station.add("7_left.png", fundus(1, 2))
    firefox.send("Navigate", url=station.link)
    opened("7_left.png")
    paths = [save(tmp_path / "7_right.png", fundus(2)), save(tmp_path / "b.png", bscan(1, "CNV"))]
    firefox.send("ElementSendKeys", id=firefox.find("#files"), text="\n".join(map(str, paths)))
    firefox.wait_for_text("#intake-summary", "2 added")
    assert (drawn("#picture"), drawn("#layer")) == (True, False)
    firefox.type("glp")
    firefox.wait_for_text("#layer-note", "Hard exudates")
    firefox.wait_for_text("#zoom", "100 %")
    assert drawn("#layer")

    firefox.type("1")
    firefox.wait_for_text("#reader[open]", "Your name")
    firefox.type("Grader 1\ue007")
    firefox.wait_for_text("#verdict", "Mild NPDRClear✓ Read by Grader 1")
    firefox.type("j")
    opened("b.png")
    firefox.type("cj")
    opened("7_right.png")
    firefox.click("[data-key='4']")
    firefox.wait_for_text("#verdict", "Read by")
    firefox.send("Refresh")
    firefox.wait_for_text("#verdict", "Proliferative DRRefer")

    firefox.click("#open-downloads")
    firefox.wait_for_text("#downloads[open]", "2 cases to refer")
    firefox.click("#tables button")
    table = tmp_path / "referrals.csv"
    rows = wait_for(lambda: table.exists() and parse_csv(table.read_bytes()))
    assert {row["file"]: row["finding"] for row in rows} == {
        "7_right.png": "Proliferative DR",
        "b.png": "CNV",
    }
