import json
import os

import pytest
from support import need_module, need_program

_QUIET_CHROMIUM = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="session")
def visit(tmp_path_factory):
    """Open a file in a real browser, checking that it asks for nothing and logs nothing."""
    webdriver = need_module("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = need_program("chromium")
    for flag in _QUIET_CHROMIUM.split():
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    service = webdriver.ChromeService(need_program("chromedriver"))

    def open_page(path, scripts=0, width=1300):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get("about:blank")
        browser.get_log("performance")
        browser.get(path.as_uri())
        log = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
        asked = [e["params"]["request"]["url"] for e in log if e["method"].endswith("WillBeSent")]
        assert {url for url in asked if not url.startswith(("data:", "about:"))} == {path.as_uri()}
        assert browser.get_log("browser") == []
        assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
        assert browser.execute_script("return document.scripts.length") == scripts
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        return browser

    with webdriver.Chrome(options, service) as browser:
        yield open_page
