"""A loader's count of epochs, and its `state_dict()`, which every later version must read."""

from typing import Any

import torch

from gpusample.engine.config import LATER_OPTIONS, Fingerprint
from gpusample.engine.engine import Engine
from gpusample.engine.schedule import Epoch, Schedule

VERSION = 1
_RECIPE_KEYS = (
    *("shuffle_seed", "shuffle_state", "sampler_epoch", "sampler_options"),
    *("positions", "bounds", "rank"),
)


class AnnouncedEpoch:
    """Serves as `loader.sampler.set_epoch`, which is how Lightning announces each epoch."""

    epoch: int | None = None

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


class Epochs:
    """Which epoch of a loader comes next, and how far the latest one has got."""

    def __init__(self) -> None:
        self.next_number = 0
        self.calls = 0  # of the loader for single batches, since the last epoch began
        self.announced = AnnouncedEpoch()
        self.resumed: Epoch | None = None  # from a loaded state, until the loader is iterated
        self._latest: Epoch | None = None
        self._graph_version: object = None  # the one that the latest epoch began with
        # What a saved state says of the loader, if an epoch has outlived its arguments.
        self._begun_as: tuple[Schedule, Fingerprint] | None = None

    def set_next(self, number: int) -> None:
        """Set the number of the next epoch. A resumed epoch with another number is dropped."""
        self.next_number, self.calls = number, 0
        self._latest = self.announced.epoch = None
        if self.resumed and self.resumed.number != number:
            self.resumed = None

    def upcoming(self, engine: Engine) -> Epoch:
        """Return the resumed epoch, unless its batches would now be others, or else a new one."""
        if self.resumed and self._begun_as:
            self.restore(engine, self.save(engine))
        return self.resumed or engine.begin(self.next_number)

    def begin(self, epoch: Epoch, engine: Engine) -> None:
        """Note that an epoch has begun."""
        self._latest, self.resumed, self._begun_as = epoch, None, None
        self.next_number, self.calls = epoch.number + 1, 0
        self._graph_version = engine.graph_version()

    def before_change(self, engine: Engine, assigned: bool) -> None:
        """Remember what an unfinished epoch began with, before an assignment or a refresh."""
        if (assigned or self.resumed) and not self._begun_as and self._unfinished(engine):
            self._begun_as = engine.config.schedule, engine.fingerprint

    def save(self, engine: Engine) -> dict[str, Any]:
        """Return the loader's `state_dict()`."""
        epoch = self._unfinished(engine)
        if epoch and self._begun_as:
            return _save(*self._begun_as, self.next_number, epoch)
        return _save(engine.config.schedule, engine.fingerprint, self.next_number, epoch)

    def restore(self, engine: Engine, state: object) -> None:
        """Go on from a `state_dict()`, or refuse one from another graph or other options."""
        self.next_number, self.resumed = _restore(engine.config.schedule, engine.fingerprint, state)
        self._latest, self.calls, self._begun_as = None, 0, None

    def _unfinished(self, engine: Engine) -> Epoch | None:
        """Return the epoch under way. There is none once a refresh has changed its graph."""
        same_graph = self._begun_as or self._graph_version == engine.graph_version()
        epoch = self.resumed or (self._latest if same_graph else None)
        return epoch if epoch and epoch.batch != epoch.length else None


def _holders(schedule: Schedule) -> dict[str, Any]:
    """Return the user's objects that keep state from one epoch to the next."""
    found: dict[str, Any] = {"generator": schedule.generator}
    for name, sampler in zip(("sampler", "inner_sampler"), schedule.samplers, strict=False):
        if hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict"):
            found[name] = sampler
        elif isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            found[name] = generator
    return {name: holder for name, holder in found.items() if holder is not None}


def _save(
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


def _restore(schedule: Schedule, loader: Fingerprint, state: object) -> tuple[int, Epoch | None]:
    """Return the number of the next epoch, and that epoch itself if it has begun."""
    if not isinstance(state, dict) or not {"version", "loader", "epoch", "batch"} <= state.keys():
        raise ValueError("this is not the result of a gpusample loader's state_dict()")
    if state["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"the state has version {state['version']}, and this gpusample reads up to version "
            f"{VERSION}: upgrade it"
        )
    saved = LATER_OPTIONS | state["loader"]
    if unknown := saved.keys() - loader.keys():
        raise ValueError(
            f"the state sets {min(unknown)}, which this gpusample does not have: upgrade it"
        )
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
