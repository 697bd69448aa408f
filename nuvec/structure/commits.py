"""Keeps threads from losing one another's steps, and from seeing half of one.

A compiled step runs without a lock and commits its changes under `LOCK`, if the state is still the one that it read.
An uncompiled update writes as it goes, so it claims its handles first.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from nuvec.base.errors import InvalidValueError


class Claim(NamedTuple):
    objects: frozenset[int]  # the ids of handles and containers
    running: Any  # a lock that is held until the update ends


LOCK = threading.RLock()  # never held while an array is computed
claims: dict[int, Claim] = {}  # by thread


def conflict(op_name: str) -> InvalidValueError:
    problem = "another thread or a callback changed the state while this step ran, so the step was not applied"
    return InvalidValueError(op_name, f"{problem}; give each thread its own state, or hold a lock around the step")


def rival_claim(objects: Iterable[Any]) -> Claim | None:
    """Another thread's claim on one of the objects."""
    ids, own = set(map(id, objects)), threading.get_ident()
    return next((claim for thread, claim in list(claims.items()) if thread != own and ids & claim.objects), None)


def claiming(objects: Iterable[Any], action: Callable[[], object]) -> None:
    """Run an action that changes the objects, after any other thread's that changes one of them."""
    objects, own = list(objects), threading.get_ident()
    if own in claims:  # inside an update, as a wrapper's is
        action()
        return
    claim = Claim(frozenset(map(id, objects)), threading.RLock())
    with claim.running:
        try:
            while own not in claims:
                with LOCK:
                    if (rival := rival_claim(objects) if claims else None) is None:
                        claims[own] = claim
                if rival is not None:
                    wait_for(rival)
            action()
        finally:
            claims.pop(own, None)


def wait_for(claim: Claim) -> None:
    with claim.running:
        pass


def _after_fork() -> None:
    claims.clear()  # their threads are gone
    LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_after_fork)
