"""Counts the resources of a node or of a bundle. A GPU is counted by device, so that a share never spans two."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from msgspec import Struct

from skate._wire.messages import UNITS, Amounts

UNLIMITED = 2**30


class Grant(Struct, gc=False, eq=False):
    pool: Pool
    amounts: Amounts
    gpus: tuple[tuple[str, int], ...]
    lent_cpu: int = 0

    def lend_cpus(self) -> None:
        if not self.lent_cpu and (cpu := dict(self.amounts).get("CPU")):
            self.lent_cpu = cpu
            self.pool.free["CPU"] += cpu

    def reclaim_cpus(self) -> None:
        """The pool may go below zero. It then starts nothing until it has recovered."""
        if self.lent_cpu:
            self.pool.free["CPU"] -= self.lent_cpu
            self.lent_cpu = 0

    def as_pool(self) -> Pool:
        return Pool(dict(self.amounts), dict(self.gpus))

    def release(self) -> None:
        self.reclaim_cpus()
        pool = self.pool
        for name, amount in self.amounts:
            pool.free[name] += amount
        for gpu, share in self.gpus:
            pool.free_gpus[gpu] += share


class Pool:
    def __init__(self, total: Mapping[str, int], gpus: Mapping[str, int]) -> None:
        self.total, self.total_gpus = dict(total), dict(gpus)
        self.free, self.free_gpus = dict(total), dict(gpus)

    @classmethod
    def like(cls, amounts: Amounts) -> Pool:
        """An empty pool of these amounts, with stand-ins for its GPUs."""
        gpu = dict(amounts).get("GPU", 0)
        return cls(dict(amounts), {str(start): min(UNITS, gpu - start) for start in range(0, gpu, UNITS)})

    def room_for(self, amounts: Amounts) -> int:
        """How many times `amounts` could be acquired now."""
        room = min((self.free.get(name, 0) // amount for name, amount in amounts), default=UNLIMITED)
        if room > 0 and (gpu := dict(amounts).get("GPU")):
            shares = self.free_gpus.values()
            on_devices = sum(share // min(gpu, UNITS) for share in shares) // max(1, gpu // UNITS)
            room = min(room, on_devices)
        return max(0, room)

    def emptied(self) -> Pool:
        """A copy in which nothing is held."""
        return Pool(self.total, self.total_gpus)

    def acquire(self, amounts: Amounts) -> Grant | None:
        free = self.free
        gpus: tuple[tuple[str, int], ...] = ()
        for name, amount in amounts:
            if free.get(name, 0) < amount:
                return None
            if name == "GPU" and not (gpus := self._choose_gpus(amount)):
                return None
        for name, amount in amounts:
            free[name] -= amount
        for gpu, share in gpus:
            self.free_gpus[gpu] -= share
        return Grant(self, amounts, gpus)

    def acquire_all(self, bundles: Iterable[Amounts]) -> list[Grant] | None:
        grants: list[Grant] = []
        for amounts in bundles:
            if (grant := self.acquire(amounts)) is None:
                for grant in grants:
                    grant.release()
                return None
            grants.append(grant)
        return grants

    def _choose_gpus(self, amount: int) -> tuple[tuple[str, int], ...]:
        free = self.free_gpus
        if amount < UNITS:  # the fullest device that has room, which keeps others whole
            roomy = [gpu for gpu, share in free.items() if share >= amount]
            return ((min(roomy, key=free.__getitem__), amount),) if roomy else ()
        whole = [(gpu, UNITS) for gpu, share in free.items() if share == UNITS][: amount // UNITS]
        return tuple(whole) if len(whole) * UNITS == amount else ()


def describe(amounts: Iterable[tuple[str, int]]) -> str:
    parts = (f"{name}: {amount / UNITS:.15g}" for name, amount in amounts if not name.startswith("node:__"))
    return "{" + ", ".join(parts) + "}"


def in_units(amounts: Mapping[str, int]) -> dict[str, float]:
    return {name: amount / UNITS for name, amount in amounts.items() if amount > 0}
