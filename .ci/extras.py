"""Installs each extra alone in a clean environment, far from the checkout, and runs its guide's first example.

Usage: python .ci/extras.py WHEEL_OR_GIT_URL [--as-told] [EXTRA...]

With --as-told only the core is installed, and then whatever the example's error says to install.
A local git URL needs a host: git+file://localhost/path/to/skate.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RAY = "ray==2.61.0"

SERVES_THE_DASHBOARD = """
import urllib.request

skate.shutdown()
address = skate.init(include_dashboard=True, dashboard_port=0).dashboard_url
assert b"<title>Skate" in urllib.request.urlopen(f"http://{address}").read()
"""
JOINS_RAY = """
import skate

try:
    import ray

    ray.init()
finally:
    skate.init(engine="ray")
"""


def first_example(page: str) -> str:
    return re.search(r"^```python\n(.*?)^```$", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)[1]


EXAMPLES = {name: first_example(f"docs/{name}.md") for name in ("rl", "fleet", "train", "tune", "data", "serve")} | {
    "dashboard": first_example("docs/observability.md") + SERVES_THE_DASHBOARD,
    "ray": JOINS_RAY + first_example("README.md"),
}
# These examples begin by importing pandas or torch, and Python's own error gives no advice.
SKATE_FIRST = {
    "fleet": "import skate.fleet\n",
    "train": "from skate.train.torch import TorchTrainer\nTorchTrainer(lambda: None).fit()\n",
}


def try_extra(extra: str, source: str, as_told: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"))
        python = Path(folder, "env/bin/python")
        first = SKATE_FIRST.get(extra, "") if as_told else ""
        Path(folder, "example.py").write_text(first + EXAMPLES[extra], encoding="utf-8")
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        # The torch that the tests use, where pip would otherwise fetch the newest.
        Path(folder, "pins.txt").write_text(re.search(r"torch==.*", (ROOT / "requirements-torch.txt").read_text())[0])

        def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
            return subprocess.run(command, cwd=folder, env=clean, capture_output=True, text=True, timeout=900)

        def install(*packages: str) -> None:
            pip = sys.executable, "-m", "pip", "--python", python
            done = run(*pip, "install", "--no-compile", "--constraint", "pins.txt", *packages)
            assert done.returncode == 0, f"{extra}: {done.stderr}"

        # The sandbox keeps Ray off the network, and shows that the others need none.
        example = sys.executable, ROOT / "benchmarks/sandbox.py", python, "example.py"
        if as_told:
            install(f"skate @ {source}")
            if (bare := run(*example)).returncode:
                advice = re.findall(r"pip install ([\w =.-]+)", bare.stderr)
                assert advice, f"{extra} gave no command: {bare.stderr}"
                install(*advice[-1].replace("ray==VERSION", RAY).split())
        else:
            install(f"skate[{extra}] @ {source}")
        done = run(*example)
        assert done.returncode == 0, f"{extra}: {done.stderr}"
        print(f"{extra}: its first example ran", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("source")
    parser.add_argument("extras", nargs="*", default=list(EXAMPLES))
    parser.add_argument("--as-told", action="store_true")
    options = parser.parse_intermixed_args()
    url = options.source if "://" in options.source else Path(options.source).resolve().as_uri()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda extra: try_extra(extra, url, options.as_told), options.extras))
