"""What fills the stores, and who holds it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from skate._observe.observer import Observer
from skate._observe.text import columns, size

_LARGEST = 1000
_DEEPEST = 6


@dataclass
class Holders:
    names: list[str] = field(default_factory=list)
    object: bytes | None = None
    """For a span of the store, the object whose value it is."""


def holders_of(observer: Observer, ids: list[bytes]) -> dict[bytes, Holders]:
    """An object that is inside another is held by whatever holds that one."""
    names: dict[bytes, set[str]] = {}
    parents: dict[bytes, list[bytes]] = {}
    wanted = ids
    for _ in range(_DEEPEST):
        names |= {id: set() for id in wanted}
        for report in observer.reports("holders", ids=wanted).values() if wanted else ():
            for id, (found, above) in report.items():
                names[id].update(found)
                parents.setdefault(id, []).extend(above)
        wanted = list({parent for id in wanted for parent in parents.get(id, ())} - names.keys())

    def of(id: bytes) -> Holders:
        chain = [id]
        for link in chain:
            chain += [parent for parent in dict.fromkeys(parents.get(link, ())) if parent not in chain][:100]
        return Holders(sorted({name for link in chain for name in names.get(link, ())}), next(iter(chain[1:]), None))

    return {id: of(id) for id in ids}


def makers_of(observer: Observer, ids: list[bytes]) -> dict[bytes, str]:
    reports = observer.reports("makers", ids=ids).values() if ids else ()

    def of(id: bytes) -> str:
        task, process = (next(filter(None, (report[id][at] for report in reports)), None) for at in (0, 1))
        return f"{task}()" if task else process or "a process that has ended"

    return {id: of(id) for id in ids}


def usage(observer: Observer) -> dict[str, Any]:
    """Each node's store, and its largest objects in groups with one maker and the same holders."""
    reports = observer.reports("spans", most=_LARGEST)
    spans = [span for report in reports.values() for span in report.pop("rows")]
    holders = holders_of(observer, [id for id, _, _ in spans])
    makers = makers_of(observer, [holders[id].object or id for id, _, _ in spans])
    groups: dict[tuple[str, ...], dict[str, Any]] = {}
    for id, size_bytes, on_disk in spans:
        held = holders[id]
        maker, names = makers[held.object or id], held.names or ["lineage, or another node's copy in progress"]
        if held.object is None and not any("call of" in name or "the arguments" in name for name in names):
            names = [f"{name}, through an array that it has read" for name in held.names] or names
        first = {"made_by": maker, "held_by": names, "objects": 0, "bytes": 0, "on_disk": 0}
        group = groups.setdefault((maker, *names), first | {"largest": (held.object or id).hex()})
        group["objects"] += 1
        group["bytes"] += size_bytes
        group["on_disk"] += size_bytes * on_disk
    stores = [{"node_id": node} | report for node, report in reports.items()]
    unlisted = sum(store["own"] for store in stores) - sum(span[1] for span in spans)
    return {
        "stores": stores,
        "groups": sorted(groups.values(), key=lambda group: -group["bytes"]),
        "unlisted": unlisted,
    }


def describe(found: dict[str, Any]) -> str:
    stores = [
        [
            store["node_id"],
            f"{size(store['used'])} of {size(store['capacity'])}",
            size(store["spilled"]),
            f"{store['count']:,}",
        ]
        for store in found["stores"]
    ]
    lines = columns([["NODE", "STORE", "ON DISK", "OBJECTS"], *stores])
    groups = [
        [
            size(group["bytes"]),
            f"{group['objects']:,}",
            group["made_by"],
            group["largest"],
            "; ".join(group["held_by"][:4]),
        ]
        for group in found["groups"]
    ]
    if groups:
        lines += ["", *columns([["SIZE", "OBJECTS", "MADE BY", "LARGEST", "HELD BY"], *groups])]
    if found["unlisted"]:
        lines += [f"{size(found['unlisted'])} more is in objects smaller than each node's {_LARGEST:,} largest."]
    return "\n".join(lines)
