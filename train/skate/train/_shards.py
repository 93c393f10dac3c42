"""Divides datasets among ranks. A dataset is known by its methods, so that this package need not import any."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from skate._common.checks import check_type

TRAIN_DATASET_KEY = "train"
_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|validate|eval|evaluation|test|testing|dev|holdout)(?![a-z])")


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


def load(datasets: Mapping[str, Any]) -> dict[str, Any]:
    """Call those that are functions."""
    return {name: given() if callable(given) else given for name, given in datasets.items()}


def make_shards(datasets: Mapping[str, Any], config: DataConfig, world_size: int) -> list[dict[str, Any]]:
    """Each rank's part of the loaded datasets, by name."""
    parts = {}
    for name, dataset in datasets.items():
        if config.splits(name):
            parts[name] = _divide(name, dataset, world_size)
        else:
            parts[name] = [dataset.iterator() if hasattr(dataset, "iterator") else dataset for _ in range(world_size)]
    return [{name: shards[rank] for name, shards in parts.items()} for rank in range(world_size)]


def _divide(name: str, dataset: Any, count: int) -> Sequence[Any]:
    """Shards for training are equal, because a rank with one step more would wait for ever for the others.

    Those for evaluation hold each row once instead, because a row that is left out or repeated changes the score.
    """
    _check_divisible(name, dataset)
    is_equal = not _EVALUATION.search(str(name).lower())
    if hasattr(dataset, "streaming_split"):
        return list(dataset.streaming_split(count, equal=is_equal))
    if len(dataset) < count:
        raise ValueError(f"The dataset {name!r} has {len(dataset)} rows, which is too few for {count} workers.")
    longer = len(dataset) % count
    return [
        _take(dataset, [rank - longer, *range(rank, len(dataset), count)])
        if is_equal and 0 < longer <= rank
        else dataset[rank::count]
        for rank in range(count)
    ]


def _take(dataset: Any, positions: list[int]) -> Any:
    if isinstance(dataset, Sequence):
        return (tuple if isinstance(dataset, tuple) else list)(dataset[position] for position in positions)
    if hasattr(dataset, "iloc") or type(dataset).__module__.startswith("pyarrow"):
        return dataset.take(positions)
    return dataset[positions]


def _check_divisible(name: str, dataset: Any) -> None:
    has_rows = hasattr(dataset, "shape") or (isinstance(dataset, Sequence) and not isinstance(dataset, str | bytes))
    if not (has_rows or hasattr(dataset, "streaming_split")):
        raise TypeError(
            f"Cannot divide the dataset {name!r}, of type {type(dataset).__name__}, among workers. Give a list, an "
            "array, a frame or an object with streaming_split(). For a torch Dataset, use prepare_data_loader()."
        )
