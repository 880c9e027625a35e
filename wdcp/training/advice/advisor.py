"""Running the checks at the right moments, and logging each warning once."""

import logging
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from wdcp.format.catalog import Catalog
from wdcp.training.advice import checks, pytrees, settings
from wdcp.training.advice import outline as outlines
from wdcp.training.advice.outline import Outline, outline, walk
from wdcp.training.save.flatten import Flattener

logger = logging.getLogger("wdcp")


class Built(NamedTuple):
    """A state as the script has built it."""

    outline: Outline
    settings: dict[str, str]


class Advisor:
    """Warns of a state that a resume will not bring back. Only the leader's is `enabled`.

    It holds none of the state's objects, since one of them may refer to the `Checkpointer`.
    """

    def __init__(self, *, enabled: bool) -> None:
        # The settings as the script built them, which are stored with each save.
        self.settings: dict[str, str] = {}
        # The script did not call `resume()` itself, so it has done nothing with what was loaded.
        self.resumed_by_loop = False
        # The script looks at a checkpoint before it resumes, so it can build what came late.
        self.has_peeked = False
        self._enabled, self._warned = enabled, set[Hashable]()
        self._built_settings: dict[str, str] | None = None
        self._built: Outline | None = None
        self._first_step = self._saves = 0
        self._layout = 0
        self._state_dicts: dict[str, Any] = {}
        self._marks: dict[int, dict[str, Hashable]] = {}
        self._arrays = pytrees.Arrays({}, {}, {})

    def outline(self, state: Mapping[str, Any]) -> Built | None:
        """Describe the state as the script has built it, before a resume changes it."""
        with _never_failing():
            return Built(outline(state), settings.find(walk(state))) if self._enabled else None
        return None

    def after_resume(
        self, state: Mapping[str, Any], built: Built | None, recorded: dict[str, str], step: int
    ) -> None:
        """Warn of the settings that a resume has overridden, and choose those to record."""
        self._begin(state, built, step)
        if not built:
            return
        # At a second resume, the state holds what training has left, and not what was built.
        if self._built_settings is None:
            self._built_settings = built.settings
        with _never_failing():
            wanted = self._built_settings
            loaded = settings.find_loaded(walk(state), wanted)
            if names := settings.overridden(recorded, wanted, loaded):
                self._warn_once(tuple(names), settings.describe(names, wanted, loaded))
            self.settings = settings.to_record(recorded, wanted, loaded)

    def check_save(self, state: Mapping[str, Any], flat: Flattener, step: int) -> None:
        if not (self._saves or self._built):  # The run has begun without a resume.
            self._begin(state, self.outline(state), step)
        self._saves += 1
        if self._built:
            with _never_failing():
                for subject, message in self._find(self._built, state, flat, step):
                    self._warn_once(subject, message)

    def _warn_once(self, subject: Hashable, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            logger.warning("%s", message)

    def _begin(self, state: Mapping[str, Any], built: Built | None, step: int) -> None:
        self._built, self._first_step, self._saves = built.outline if built else None, step, 0
        with _never_failing():
            items = [item for item in walk(state) if not item.is_attribute] if built else []
            self._state_dicts = {
                item.name: item.value for item in items if outlines.state_dict_kind(item.value)
            }
            self._marks = {
                id(item.value): outlines.attribute_marks(item.value)
                for item in filter(outlines.is_object, items)
            }
            self._arrays = pytrees.describe(state if built else {})

    def _find(
        self, built: Outline, state: Mapping[str, Any], flat: Flattener, step: int
    ) -> checks.Warnings:
        yield from checks.empty_state_dicts(flat, self._marks)
        # The other checks walk the state. They run when its objects, or its tensors' names, shapes
        # or dtypes have changed, and at saves 1, 2, 4, 8 and so on for any change that keeps those.
        objects = ((key, type(value)) for key, value in flat.objects.items())
        tensors = ((name, one.piece.dtype, one.piece.shape) for name, one in flat.sources.items())
        before, self._layout = self._layout, hash((*objects, *tensors))
        if before == self._layout and self._saves.bit_count() > 1:
            return
        items = walk(state)
        unchanged = [
            item.name
            for item in items
            if step > self._first_step and self._state_dicts.get(item.name) is item.value
        ]
        yield from checks.bare_state_dicts(items, flat, unchanged, self.resumed_by_loop)
        arrays = pytrees.describe(state)
        if step > self._first_step:
            yield from pytrees.untrained(self._arrays, arrays, flat)
        if not self.has_peeked:
            yield from pytrees.changed_arrays(self._arrays, arrays)
            yield from checks.changed_objects(built, items, flat)
            yield from checks.changed_modules(built, items, flat)
            yield from checks.changed_tensors(built, state, items, flat)
            yield from checks.changed_optimizers(built, state)
            yield from checks.changed_schedulers(built, items)
        yield from checks.models_without_engines(items)
        yield from checks.unsaved_by_optimizers(items, flat)


class MetricAdvisor:
    """Warns once if no checkpoint has the metric that `keep_best` names."""

    def __init__(self) -> None:
        self._missing: str | None = None
        self._seen = set[str]()
        self._done = False

    def check_commit(self, catalog: Catalog) -> None:
        """Warn as soon as a save has a near match. Any other metric may only be more frequent."""
        wanted, _, keep = catalog.settings.keep_best
        if self._done or not keep:
            return
        self._missing = wanted
        new = catalog.timeline[-1].metrics.keys() - self._seen
        self._seen |= new
        if any(wanted in checkpoint.metrics for checkpoint in catalog.timeline):
            self.dismiss()
        elif checks.near_match(wanted, new):
            self.close()

    def dismiss(self) -> None:
        self._done = True

    def close(self) -> None:
        if self._missing and not self._done:
            logger.warning("%s", checks.describe_missing_metric(self._missing, self._seen))
        self.dismiss()


@contextmanager
def _never_failing() -> Iterator[None]:
    """Keep a strange object, on which a check fails, from costing a save or a resume."""
    try:
        yield
    except Exception:
        logger.debug("The state could not be checked.", exc_info=True)
