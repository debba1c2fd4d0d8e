"""The contents of `state_dict()`. Users store these, so every later version must read them."""

from typing import Any

import torch

from gpusample.engine.fingerprint import Fingerprint
from gpusample.engine.schedule import Epoch, Schedule

VERSION = 1
# The entries of a fingerprint that the first release did not have, each with the value that leaves
# batches as they were. A state holds one only if it differs, so older states lack nothing.
LATER_OPTIONS: Fingerprint = {
    "strategy": "uniform",
    "true_negatives": False,
    "batch of walks": None,
    "strict_time": None,
}
_RECIPE_KEYS = (
    *("shuffle_seed", "shuffle_state", "sampler_epoch", "sampler_options"),
    *("positions", "bounds", "rank"),
)


def _holders(schedule: Schedule) -> dict[str, Any]:
    """The user's objects that carry state from one epoch to the next."""
    found: dict[str, Any] = {"generator": schedule.generator}
    for name, owner in zip(("sampler", "inner_sampler"), schedule.samplers, strict=False):
        if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
            found[name] = owner
        elif isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            found[name] = generator
    return {name: holder for name, holder in found.items() if holder is not None}


def save(
    schedule: Schedule, loader: Fingerprint, next_epoch: int, epoch: Epoch | None
) -> dict[str, Any]:
    state: dict[str, Any] = {
        "version": VERSION,
        "loader": {
            name: value
            for name, value in loader.items()
            if (name, value) not in LATER_OPTIONS.items()
        },
        "epoch": next_epoch,
        "batch": 0,
    }
    if schedule.sampler is not None:
        state["sampler_options"] = schedule.sampler_options()
    if epoch is not None and epoch.batch != epoch.length:
        if epoch.recipe is None:
            raise RuntimeError(
                "state_dict() cannot record the rest of this epoch, because the sampler has no "
                "length or is too long to list. Give it a __len__, or save only after it has ended."
            )
        state |= {"epoch": epoch.number, "batch": epoch.batch, "key": epoch.key, **epoch.recipe}
    for name, holder in _holders(schedule).items():
        state[name] = (
            holder.get_state() if isinstance(holder, torch.Generator) else holder.state_dict()
        )
    return state


def restore(schedule: Schedule, loader: Fingerprint, state: object) -> tuple[int, Epoch | None]:
    """The number of the next epoch, and that epoch itself if it has begun."""
    if not isinstance(state, dict) or not {"version", "loader", "epoch", "batch"} <= state.keys():
        raise ValueError("this is not the result of a gpusample loader's state_dict()")
    if state["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"the state has version {state['version']}, and this gpusample reads up to version "
            f"{VERSION}: upgrade it"
        )
    saved = LATER_OPTIONS | state["loader"]
    for name in saved.keys() - loader.keys():
        raise ValueError(f"the state sets {name}, which this gpusample does not have: upgrade it")
    if "sampler_options" in state:  # which the first release did not record
        saved, loader = saved | state["sampler_options"], loader | schedule.sampler_options()
    for name, value in loader.items():
        if saved.get(name) != value:
            raise ValueError(
                f"the state is from another graph or other options: its {name} is "
                f"{saved.get(name)}, and this loader's is {value}"
            )
    epoch = None
    if "key" in state:
        recipe = {key: state[key] for key in _RECIPE_KEYS if key in state}
        epoch = schedule.rebuild(state["epoch"], state["key"], recipe)
        if not 0 <= state["batch"] <= (epoch.length or 0):
            raise ValueError(
                f"the state is at batch {state['batch']} of an epoch of {epoch.length}"
            )
        epoch.batch = state["batch"]
    for name, holder in _holders(schedule).items():
        if name in state and isinstance(holder, torch.Generator):
            holder.set_state(state[name].cpu())
        elif name in state:
            holder.load_state_dict(state[name])
    return state["epoch"], epoch
