"""Finds the rows in a JSON file that is one object, as pandas' `to_json` writes a frame."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from skate.data._files.listing import BadFileError

ORIENTS = (None, "records", "columns", "index", "split", "table")


def frame_rows(path: str, value: dict[str, Any], orient: str | None) -> list[Any]:
    """An object that is no frame is one row. An index other than 0, 1, 2 and so on becomes the column `index`."""
    orient = orient or _find_orient(path, value)
    try:
        if orient == "columns":
            labels = list(dict.fromkeys(label for cells in value.values() for label in cells.keys()))  # noqa: SIM118
            rows = [{name: cells.get(label) for name, cells in value.items()} for label in labels]
        elif orient == "index":
            labels, rows = list(value), [{**row} for row in value.values()]
        elif orient == "split":
            if len(set(names := list(map(str, value["columns"])))) < len(names):
                raise ValueError("a column's name is repeated")
            rows = [dict(zip(names, cells, strict=True)) for cells in value["data"]]
            labels = value.get("index", range(len(rows)))
        elif orient == "table":
            rows = [{**row} for row in value["data"]]
            has_index = value["schema"].get("primaryKey") == ["index"]
            labels = [row.pop("index") if has_index else at for at, row in enumerate(rows)]
        else:
            return [value]
        if list(map(str, labels)) == list(map(str, range(len(rows)))):
            return rows
        if orient in ("columns", "index") and _are_places(labels):
            labels = list(map(int, labels))
        name = "level_0" if "index" in rows[0] else "index"
        return [{name: label} | row for label, row in zip(labels, rows, strict=True)]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise BadFileError(
            path,
            f'it is not a frame with orient="{orient}" ({error!r}). To read it as one row, pass orient="records".',
        ) from None


def _find_orient(path: str, value: dict[str, Any]) -> str:
    if value.keys() - {"index"} == {"columns", "data"} and all(isinstance(one, list) for one in value.values()):
        return "split" if all(isinstance(row, list) for row in value["data"]) else "records"
    if value.keys() == {"schema", "data"} and isinstance(value["schema"], dict) and "fields" in value["schema"]:
        return "table"
    first = next(iter(value.values()), None)
    if not (isinstance(first, dict) and all(isinstance(one, dict) and [*one] == [*first] for one in value.values())):
        return "records"
    if _are_places(first) != _are_places(value):
        return "columns" if _are_places(first) else "index"
    if len(first) < 2:
        return "records"
    raise BadFileError(
        path,
        f'it is one object of objects, as pandas writes a frame. If {[*value]!r:.80} are columns, pass orient="columns"'
        '. If they are rows, pass orient="index". If the whole file is one row, pass orient="records".',
    )


def _are_places(labels: Collection[str]) -> bool:
    return all(label.isdecimal() and label == str(int(label)) for label in labels)
