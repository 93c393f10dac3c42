"""Divides datasets among ranks. A dataset is known by its methods, so that this package need not import any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from skate._common.checks import check_type

TRAIN_DATASET_KEY = "train"


@dataclass
class DataConfig:
    """Which datasets are divided among the ranks. Each rank gets the whole of the others."""

    datasets_to_split: Literal["all"] | Sequence[str] = "all"

    def __post_init__(self) -> None:
        if self.datasets_to_split != "all":
            check_type("datasets_to_split", self.datasets_to_split, (list, tuple), '"all" or a list of names')

    def splits(self, name: str) -> bool:
        return self.datasets_to_split == "all" or name in self.datasets_to_split


def check_datasets(datasets: Mapping[str, Any], config: DataConfig) -> None:
    check_type("datasets", datasets, Mapping, 'a dict such as {"train": dataset}')
    check_type("dataset_config", config, DataConfig, "a DataConfig")
    if config.datasets_to_split != "all" and (unknown := set(config.datasets_to_split) - set(datasets)):
        raise ValueError(f"datasets_to_split names {sorted(unknown)}, but the datasets are {sorted(datasets)}.")
    for name, dataset in datasets.items():
        if config.splits(name) and not callable(dataset):
            _check_divisible(name, dataset)


def make_shards(datasets: Mapping[str, Any], config: DataConfig, world_size: int) -> list[dict[str, Any]]:
    """Each rank's datasets, by name."""
    parts = {}
    for name, given in datasets.items():
        dataset = given() if callable(given) else given
        if config.splits(name):
            parts[name] = _divide(name, dataset, world_size)
        else:
            parts[name] = [dataset.iterator() if hasattr(dataset, "iterator") else dataset for _ in range(world_size)]
    return [{name: shards[rank] for name, shards in parts.items()} for rank in range(world_size)]


def _divide(name: str, dataset: Any, count: int) -> Sequence[Any]:
    """Shards are equal, because a rank with one batch more would wait for ever for the others."""
    _check_divisible(name, dataset)
    if hasattr(dataset, "streaming_split"):
        return list(dataset.streaming_split(count, equal=True))
    if not (rows := len(dataset) // count):
        raise ValueError(f"The dataset {name!r} has {len(dataset)} rows, which is too few for {count} workers.")
    return [dataset[rank : rows * count : count] for rank in range(count)]


def _check_divisible(name: str, dataset: Any) -> None:
    has_rows = hasattr(dataset, "shape") or (isinstance(dataset, Sequence) and not isinstance(dataset, str | bytes))
    if not (has_rows or hasattr(dataset, "streaming_split")):
        raise TypeError(
            f"Cannot divide the dataset {name!r}, of type {type(dataset).__name__}, among workers. Give a list, an "
            "array, a frame or an object with streaming_split(). For a torch Dataset, use prepare_data_loader()."
        )
