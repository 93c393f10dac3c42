"""Compares a release with the live one: which replicas can stay, and how to tell the user."""

from __future__ import annotations

from msgspec.structs import replace

from skate.serve._records import Plan, Release


def keeping_replicas(release: Release, live: Release | None) -> Release:
    """Give the live versions to the plans whose replicas can stay, and the release its summary."""
    old = live.plans if live else {}
    kept = {name: old[name] for name, plan in release.plans.items() if name in old and _can_stay(old[name], plan)}
    sources = release.plans | kept
    plans = {
        name: replace(
            plan,
            version=sources[name].version,
            launcher=sources[name].launcher,
            dependencies={other: sources[other].version for other in plan.dependencies},
        )
        for name, plan in release.plans.items()
    }
    clauses = {
        "replaced the replicas of {}": [name for name in plans if name in old and name not in kept],
        "kept the replicas of {}, whose version is unchanged": list(kept),
        "started {}": [name for name in plans if name not in old],
        "removed {}": [name for name in old if name not in plans],
    }
    done = "; ".join(clause.format(", ".join(names)) for clause, names in clauses.items() if names)
    summary = f"{'Updated' if live else 'Created'} the application {release.app!r}: {done}."
    return replace(release, plans=plans, summary=summary)


def _can_stay(old: Plan, new: Plan) -> bool:
    """A replica cannot forget a `user_config`, and would differ from those that start without one."""
    return old.digest == new.digest and (old.settings.user_config is None or new.settings.user_config is not None)
