"""Measure Serve with wrk: beside Ray and bare uvicorn, with and without batches, and over a million requests.

Keep the machine otherwise idle.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import sandbox

SCRIPT = str(Path(__file__).resolve())
URL = "http://127.0.0.1:8000/"  # on the sandbox's own network
QUIET = {"enable_access_log": False}
RAY_AT_ITS_FASTEST = ["RAY_SERVE_THROUGHPUT_OPTIMIZED=1", "RAY_SERVE_ENABLE_HA_PROXY=1"]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MILLISECONDS = {"us": 0.001, "ms": 1, "s": 1000}


def wrk(url, connections, seconds):
    """The number of requests, their rate, and their median and 99th percentile in milliseconds."""
    command = ["wrk", "--latency", "--timeout=60s", "-t1", f"-c{connections}", f"-d{seconds}s", url]
    report = subprocess.check_output(command, text=True)
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    percentiles = re.findall(r"(?:50|99)% +([\d.]+)(\w+)", report)
    count, rate = int(re.search(r"(\d+) requests in", report)[1]), float(re.search(r"Requests/sec: +(\S+)", report)[1])
    return count, rate, *(float(amount) * MILLISECONDS[unit] for amount, unit in percentiles)


def first_reply(url):
    deadline = time.monotonic() + 60
    while True:
        try:
            with urllib.request.urlopen(url) as reply:
                return reply.read()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def deploy_trivial(**http_options):
    """It runs as a Ray program."""
    import ray
    from ray import serve

    @serve.deployment(num_replicas=2, max_ongoing_requests=100, logging_config=QUIET)
    async def ok(request):
        return "ok"

    ray.init(address="local", num_cpus=2, include_dashboard=False)
    serve.start(http_options=http_options, logging_config=QUIET)
    serve.run(ok.bind(), logging_config=QUIET)


def bare_app():
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse
    from starlette.routing import Route

    async def ok(request):
        return PlainTextResponse("ok")

    return Starlette(routes=[Route("/", ok)])


def work(side, seconds):
    """One side of `overhead`. The sandbox ends what it starts."""
    if side == "bare":
        options = ["--no-access-log", "--log-level=warning", f"--app-dir={Path(SCRIPT).parent}"]
        subprocess.Popen([sys.executable, "-m", "uvicorn", "--factory", "serve:bare_app", *options])
    else:
        deploy_trivial()
    assert first_reply(URL) == b"ok"
    wrk(URL, 32, seconds)
    for connections in (32, 1):
        for name, value in zip(("requests/s", "p50, ms", "p99, ms"), wrk(URL, connections, seconds)[1:], strict=True):
            print(f"\nresult {json.dumps([f'{connections} at once: {name}', value])}", flush=True)


def overhead(options):
    import compare

    def measure(launcher, side):
        with sandbox.started([*launcher, SCRIPT, "--work", side, str(options.seconds)]) as process:
            return dict(map(json.loads, compare.results(process)))

    if obstacle := sandbox.obstacle():
        sys.exit(f"Cannot isolate the benchmark: {obstacle}.")
    sides = {"Skate": ([sys.executable, "-m", "skate", "run"], "serve"), "uvicorn": ([sys.executable], "bare")}
    if options.ray:
        sides["Ray"] = ["env", *RAY_AT_ITS_FASTEST, options.ray], "serve"
    rounds = [{name: measure(*side) for name, side in sides.items()} for _ in range(options.rounds)]
    peers = list(sides)[1:]
    yield ["Figure", *sides, *(f"Over {peer}" for peer in peers)]
    for figure in rounds[0]["Skate"]:
        medians = [statistics.median(one[side][figure] for one in rounds) for side in sides]
        ratios = [statistics.median(one["Skate"][figure] / one[peer][figure] for one in rounds) for peer in peers]
        yield [figure, *medians, *(f"{ratio:.2f}x" for ratio in ratios)]


def batching(options):
    from ray import serve

    @serve.deployment(max_ongoing_requests=64, logging_config=QUIET)
    class Embedder:
        def __init__(self):
            from transformers import AutoModel, AutoTokenizer

            self.tokenizer, self.model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
            self.model.requires_grad_(False)

        def embed(self, texts):
            tokens = self.tokenizer(texts, padding=True, return_tensors="pt")
            return self.model(**tokens).last_hidden_state[:, 0].tolist()

        @serve.batch(max_batch_size=32)
        async def embed_together(self, texts):
            return self.embed(texts)

        async def __call__(self, request):
            text = request.query_params["text"]
            return await self.embed_together(text) if request.url.path == "/batched" else self.embed([text])[0]

    serve.run(Embedder.bind(), port=0)
    urls = {way: f"{serve.get_url()}/{way}?text=How+do+I+sharpen+my+skates" for way in ("single", "batched")}
    single, batched = (json.loads(first_reply(url)) for url in urls.values())
    assert max(abs(one - other) for one, other in zip(single, batched, strict=True)) < 1e-4
    yield ["Load", "Requests/s", "p50, ms", "p99, ms"]
    for connections in (32, 1):
        rounds = [[wrk(url, connections, options.seconds)[1:] for url in urls.values()] for _ in range(options.rounds)]
        for way, samples in zip(urls, zip(*rounds, strict=True), strict=True):
            yield [f"{connections} at once, {way}", *map(statistics.median, zip(*samples, strict=True))]


def memory(options):
    from ray import serve

    import compare

    deploy_trivial(port=0)
    yield ["Requests", "Memory, MiB"]
    served = 0
    for milestone in (options.requests // 10, options.requests // 2, options.requests):
        while served < milestone:
            served += wrk(serve.get_url(), 32, 1)[0]
        yield [f"{served:,}", f"{compare.memory_below(os.getpid()) / 2**20:.1f}"]


def main():
    import compare
    import skate

    groups = {"overhead": overhead, "batching": batching, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=groups, help=f"batching downloads {MODEL}, and needs transformers")
    parser.add_argument(
        "--ray", metavar="PYTHON", help="for overhead: the interpreter of an environment with ray[serve]"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the runs of each side (default: 3)")
    parser.add_argument("--seconds", type=int, default=4, help="the length of a run of wrk (default: 4)")
    parser.add_argument("--requests", type=int, default=10**6, help="for memory: how many to make (default: a million)")
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.requests) < 1 or (options.ray and options.group != "overhead"):
        parser.error("The numbers must be above 0, and --ray goes only with overhead.")
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs the program wrk, from the package of that name.")
    skate.alias_ray()
    os.environ["SKATE_ADDRESS"] = "local"
    for row in groups[options.group](options):
        compare.show([cell if isinstance(cell, str) else compare.number(cell) for cell in row])


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
