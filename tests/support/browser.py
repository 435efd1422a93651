"""Opens a report in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
# The report forbids scripts, so a page around it measures it, at the width of a phone.
PROBE = """<meta charset=utf-8><iframe width=360 height=800 srcdoc="{page}" onload="
  const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  all('details').forEach(details => details.open = true);
  const script = page.createElement('script');
  script.textContent = 'document.title = 1';
  page.head.append(script);
  script.remove();
  document.body.textContent = JSON.stringify({{
    title: page.title,
    tags: all('*').map(element => element.localName),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    answers: all('.example pre').map(element => element.textContent),
    curve: all('polyline')[0]?.getBoundingClientRect().width,
    requests: this.contentWindow.performance.getEntriesByType('resource').length,
  }})"></iframe>"""


def in_browser(page, folder):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        (pytest.fail if os.getenv("CI") else pytest.skip)("chromium is not on PATH")
    (folder / "probe.html").write_text(PROBE.format(page=html.escape(page)), encoding="utf-8")
    flags = [*BROWSER_FLAGS.split(), f"--user-data-dir={folder}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
