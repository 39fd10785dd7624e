"""What report.html costs: to write, as a share of a check in the same run, and to open for a large model.

python benchmarks/report_page.py tests/models/resnet18_resized.py --target xnnpack
"""

import argparse
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from overhead import cost
from playwright.sync_api import sync_playwright

import opdrift
from opdrift.core.report import ModuleCost, Source
from opdrift.render import html

RUNS = 5
# In a new process, so that the imports which only the page needs are counted.
WRITE = """
import pathlib, sys, time, opdrift.commands
folder = pathlib.Path(sys.argv[1])
report = opdrift.load(folder)
start = time.process_time()
from opdrift.driver import finishing
from opdrift.render import html
finishing.listing(report)
html.write(folder, report)
assert "torch" not in sys.modules
print(time.process_time() - start)
"""
# The page asks for a frame before it starts on its charts. Holding that back parts the two costs.
HOLD_CHARTS = """
const frame = requestAnimationFrame.bind(window), held = [];
window.requestAnimationFrame = (then) => held.push(then);
window.shown = () => new Promise((then) => frame(() => setTimeout(then)));
window.busy = (charts) => charts.ariaBusy !== "false";
window.release = () => { window.requestAnimationFrame = frame; held.forEach((then) => frame(then)); };
"""


def enlarged(report, count):
    """The report with copies of its operators, each with a module, a source line and a scale of its own."""
    operators = list(report.operators)
    for number in range(len(operators), count):
        like = report.operators[number % len(report.operators)]
        line = Source("model.py", number, "forward", f"hidden_{number} = self.blocks[{number}](hidden, mask)")
        names = {"id": f"{like.id}_{number}", "module": f"blocks.{number // len(report.operators)}.{like.module}"}
        operators.append(replace(like, **names, source=line, stack=(*like.stack, line)))
    found = report.sensitivity
    if found:
        extra = zip(operators[len(report.operators) :], itertools.cycle(found.scales))
        scales = [replace(s, id=o.id, module=o.module, source=o.source, histogram=None) for o, s in extra]
        paths = dict.fromkeys(s.module.rsplit(".", cut)[0] for s in scales for cut in range(s.module.count(".") + 1))
        modules = (*found.modules, *(ModuleCost(path, 40, 0.001) for path in paths))
        found = replace(found, scales=(*found.scales, *scales), modules=modules)
    return replace(report, operators=tuple(operators), sensitivity=found)


def opening(browser, file):
    """Seconds passed and of CPU in the page's process: until all but the charts can be used, and until they can too."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.add_init_script(HOLD_CHARTS)
        session = context.new_cdp_session(page)
        session.send("Performance.enable")

        def spent():
            metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
            return page.evaluate("performance.now()") / 1000, metrics["ProcessTime"]

        page.goto(file.as_uri())
        page.evaluate("shown()")
        usable = spent()
        page.evaluate("release()")
        while page.evaluate("[...document.querySelectorAll('.chart')].some(busy)"):
            page.wait_for_timeout(50)
        return (*usable, *spent())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--target", required=True)
    parser.add_argument("--operators", type=int, default=5000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        folder = Path(temporary)
        check = [sys.executable, "-m", "opdrift", "check", arguments.model, "--target", arguments.target]
        check += ["--precision", "int8", "--sensitivity"]
        whole, _ = cost([*check, "--out", folder, "--no-cache"], {})
        write = statistics.median(
            float(subprocess.check_output([sys.executable, "-c", WRITE, folder])) for _ in range(RUNS)
        )
        print(f"check {whole:.1f} s of CPU; writing the page {write:.2f} s, {write / whole:.1%}")

        html.write(folder, enlarged(opdrift.load(folder), arguments.operators))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        runs = [opening(browser, folder / html.FILE) for _ in range(RUNS)]
        usable, usable_cpu, drawn, drawn_cpu = map(statistics.median, zip(*runs, strict=True))
        print(
            f"{arguments.operators} operators: {(folder / html.FILE).stat().st_size / 1e6:.2f} MB; usable after "
            f"{usable:.2f} s ({usable_cpu:.2f} s of CPU), all charts drawn after {drawn:.2f} s ({drawn_cpu:.2f} s)"
        )


if __name__ == "__main__":
    main()
