"""Read a CSV file, add a column, summarise it and write Parquet. The flowers are Fisher's irises, from scikit-learn."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris

from skate import data


def add_area(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return batch | {"petal area": batch["petal length (cm)"] * batch["petal width (cm)"]}


def main(folder: Path) -> None:
    load_iris(as_frame=True).frame.to_csv(folder / "iris.csv", index=False)

    flowers = data.read_csv(folder / "iris.csv").map_batches(add_area).materialize()
    print(flowers)
    flowers.show(2)
    print(flowers.groupby("target").mean("petal area").to_pandas().round(2))

    flowers.write_parquet(folder / "out")
    print(data.read_parquet(folder / "out").count(), "rows were written")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
