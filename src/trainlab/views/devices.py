"""The Devices view: where every tensor lives, and where two devices first meet."""

import collections
import re
from collections.abc import Iterable

from markupsafe import Markup

from trainlab.facts import Facts
from trainlab.facts.devices import DeviceMap, Placed
from trainlab.facts.trace import Failure
from trainlab.views.templating import fill, hint
from trainlab.views.tree import Leaf, fold

_ROOTS = {"parameter": "parameters", "buffer": "buffers", "unregistered": "unregistered tensors"}


def picture(facts: Facts) -> Markup:
    if facts.devices is None or not facts.devices.tensors:
        return meeting(facts) or hint("Pass model= or trainer= to see where each tensor lives.")
    return overview(facts.devices) + tree(facts.devices) + meeting(facts)


def overview(devices: DeviceMap) -> Markup:
    return fill("device_overview", devices=devices, held=_bytes_by_device(devices.tensors))


def tree(devices: DeviceMap, *, strays_only: bool = False, containing: str = "") -> Markup:
    leaves = [
        Leaf(
            (_ROOTS.get(placed.owner, placed.owner), *placed.array.name.split(".")),
            placed,
            placed.stray,
            placed.array.device,
        )
        for placed in devices.tensors
        if containing in placed.array.name and (placed.stray or not strays_only)
    ]
    if not leaves:
        return hint("No tensor has that name." if containing else "No tensor is astray.")
    roots = fold(leaves, lambda label: bool(containing) or label in ("parameters", "batch"))
    return fill("device_tree", roots=roots, bytes_by_device=_bytes_by_device)


def meeting(facts: Facts) -> Markup:
    """The operation at which two devices first met, or nothing if none did."""
    failures = [facts.crash.failure, *facts.failures] if facts.crash else facts.failures
    failure = next((each for each in failures if each.mixes_devices), None)
    if failure is None:
        return Markup()
    return fill("device_meeting", failure=failure, code=_marked_line(failure))


def _marked_line(failure: Failure) -> list[str]:
    """The user's line in pieces, of which every second one is a stray variable."""
    text = failure.line.text if failure.line else ""
    strays = "|".join(re.escape(each.label) for each in failure.operands if each.stray)
    return re.split(rf"(?<![\w.])({strays})(?!\w)", text) if strays else [text]


def _bytes_by_device(tensors: Iterable[Placed]) -> dict[str, int]:
    held: collections.Counter[str] = collections.Counter()
    for placed in tensors:
        held["offloaded" if placed.offloaded else placed.array.device] += placed.array.nbytes
    return dict(held.most_common())
