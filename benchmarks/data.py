"""Measure skate.data beside Ray Data and pandas, and at scale. Keep the machine otherwise idle."""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import compare
import sandbox

SHOPS, FILE_ROWS, ROW_BYTES = 5000, 500_000, 24


def write_sales(folder, rows):
    random = np.random.default_rng(0)
    for start in range(0, rows, FILE_ROWS):
        size = min(FILE_ROWS, rows - start)
        columns = {"shop": random.permutation(size) % SHOPS, "units": random.integers(9, size=size)}
        pq.write_table(pa.table(columns | {"price": random.random(size)}), folder / f"{start}.parquet")


def revenue(batch):
    return {**batch, "revenue": batch["units"] * batch["price"]}


def dataset_jobs(sales, out, **options):
    """The same Ray program for Skate and for Ray. Each job returns its number of rows, where that costs nothing."""
    import ray.data

    ray.init(num_cpus=2, include_dashboard=False, **options)
    ray.data.range(100).map_batches(lambda batch: batch).materialize()
    return {
        "Map": lambda: ray.data.read_parquet(sales).map_batches(revenue).write_parquet(out),
        "Group by": lambda: len(ray.data.read_parquet(sales).groupby("shop").sum("units").take_all()),
        "Sort": lambda: ray.data.read_parquet(sales).sort("price").materialize().count(),
    }


def pandas_jobs(sales, out):
    import pandas as pd

    return {
        "Map": lambda: pd.read_parquet(sales).eval("revenue = units * price").to_parquet(f"{out}/all.parquet"),
        "Group by": lambda: len(pd.read_parquet(sales).groupby("shop")["units"].sum()),
        "Sort": lambda: len(pd.read_parquet(sales).sort_values("price")),
    }


def work(side, rows, store_bytes):
    with tempfile.TemporaryDirectory() as sales, tempfile.TemporaryDirectory() as out:
        write_sales(Path(sales), rows)
        options = {"object_store_memory": store_bytes} if store_bytes else {}
        jobs = pandas_jobs(sales, out) if side == "pandas" else dataset_jobs(sales, out, **options)
        for name, job in jobs.items():
            peak = compare.PeakMemory(os.getpid())
            with peak if store_bytes else contextlib.nullcontext():
                began = time.perf_counter()
                count = job()
                elapsed_s = time.perf_counter() - began
            count = count or sum(pq.read_metadata(path).num_rows for path in Path(out).iterdir())
            assert count == (SHOPS if name == "Group by" else rows)
            print(f"\nresult {json.dumps([name, [elapsed_s, peak.most_bytes]])}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["speed", "scale"], help="scale is measured on Skate alone")
    parser.add_argument("--ray", metavar="PYTHON", help="the interpreter of an environment with ray[data]")
    parser.add_argument("--rounds", type=int, default=3, help="the runs of each side (default: 3)")
    parser.add_argument("--rows", type=int, default=4_000_000, help="scale also takes ten times as many")
    parser.add_argument("--store-mib", type=int, help="for scale (default: a quarter of the larger dataset)")
    options = parser.parse_args()
    if obstacle := sandbox.obstacle():
        sys.exit(f"Cannot isolate the benchmark: {obstacle}.")
    skate = [sys.executable, "-m", "skate", "run"]

    def measure(launcher, *arguments):
        with sandbox.started([*launcher, str(Path(__file__).resolve()), "--work", json.dumps(arguments)]) as process:
            return dict(map(json.loads, compare.results(process)))

    if options.group == "speed":
        sides = {"Skate": skate, **({"Ray": [options.ray]} if options.ray else {}), "pandas": [sys.executable]}
        rounds = [{side: measure(sides[side], side, options.rows, 0) for side in sides} for _ in range(options.rounds)]
        compare.show(["Million rows/s", *sides, *(f"vs {side}" for side in list(sides)[1:])])
        for name in rounds[0]["Skate"]:
            rates = {side: np.array([options.rows / 1e6 / one[side][name][0] for one in rounds]) for side in sides}
            ratios = (f"{np.median(rates['Skate'] / rates[side]):.1f}x" for side in list(sides)[1:])
            compare.show([name, *(compare.number(np.median(rate)) for rate in rates.values()), *ratios])
        return

    store_bytes = (options.store_mib or 0) * 2**20 or max(2**26, 10 * options.rows * ROW_BYTES // 4)
    compare.show([f"With a store of {store_bytes / 2**20:,.0f} MiB", "Rows", "Seconds", "Peak MiB"])
    for rows in (options.rows, 10 * options.rows):
        rounds = [measure(skate, "Skate", rows, store_bytes) for _ in range(options.rounds)]
        for name in rounds[0]:
            elapsed_s, most_bytes = map(statistics.median, zip(*(one[name] for one in rounds), strict=True))
            compare.show([name, f"{rows:,}", f"{elapsed_s:.2f}", f"{most_bytes / 2**20:,.0f}"])


if __name__ == "__main__":
    work(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
