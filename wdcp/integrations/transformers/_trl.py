"""What TRL's trainers keep besides the state of Transformers' `Trainer`. TRL is not imported."""

from collections import defaultdict
from typing import Any

from accelerate.utils import send_to_device

from wdcp import MismatchError
from wdcp.integrations._patching import missing
from wdcp.integrations.transformers._entries import logger, warn_if_missing

# The arguments that decide which rollouts a step trains on.
_GENERATION = ("steps_per_generation", "num_iterations", "num_generations")
_ROLLOUTS = ("_step", "_buffered_inputs")
_ENTROPY = ("entropy_coef", "_last_world_entropy")
# The attributes that show a state which cannot be saved, each with what a resume loses.
_NOT_SAVED = {
    "vllm_generation": "vLLM's random state, so it samples other completions",
    "rollout_worker": "the rollouts that the worker has queued, so it samples others",
}


def entries(trainer: Any) -> dict[str, Any]:
    """Return the further entries of the state for a trainer of TRL, and none for another."""
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return {}
    arguments = trainer.args
    found: dict[str, Any] = {"metrics": _Metrics(trainer)}
    if hasattr(arguments, "steps_per_generation") and _has(
        trainer, _ROLLOUTS, "A resume within a generation samples it again, and trains differently."
    ):
        found["rollouts"] = _Rollouts(trainer)
    if getattr(arguments, "use_adaptive_entropy", False) and _has(
        trainer, _ENTROPY, "A resume starts the adaptive entropy coefficient again."
    ):
        found["entropy"] = _Attributes(trainer, _ENTROPY)
    if getattr(arguments, "sync_ref_model", False) and _has(
        trainer, ("ref_model",), "A resume starts from the first reference model again."
    ):
        found["ref_model"] = trainer.ref_model
    for name, loss in _NOT_SAVED.items():
        if getattr(trainer, name, None) is not None:
            logger.warning("A resume does not bring back %s. The rest is saved.", loss)
    return found


def _has(trainer: Any, names: tuple[str, ...], consequence: str) -> bool:
    warn_if_missing(absent := missing(trainer, *names), consequence)
    return not absent


class _Attributes:
    """Some attributes of the trainer, as an object with a `state_dict`."""

    def __init__(self, trainer: Any, names: tuple[str, ...]) -> None:
        self._trainer, self._names = trainer, names

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._trainer, name) for name in self._names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self._names:
            setattr(self._trainer, name, send_to_device(state[name], self._trainer.args.device))


class _Rollouts(_Attributes):
    """The completions that were sampled for several steps, and the count of those used."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer, _ROLLOUTS)
        self._arguments = {name: getattr(trainer.args, name, None) for name in _GENERATION}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"arguments": self._arguments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, now in self._arguments.items():
            if (then := state["arguments"][name]) != now:
                raise MismatchError(
                    f"{name} was {then} and is now {now}, so the saved rollouts and data position "
                    'do not apply. Change it back, or pass skip="data" to sample afresh.'
                )
        super().load_state_dict(state)


class _Metrics:
    """The numbers that the trainer's next line of the log will report."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        # Not every trainer of TRL has these, and training does not depend on them.
        pending = getattr(self._trainer, "_metrics", {})
        return {
            "pending": {mode: dict(one) for mode, one in pending.items() if isinstance(one, dict)},
            "tokens": getattr(self._trainer, "_total_train_tokens", None),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pending = getattr(self._trainer, "_metrics", {})
        pending.update({mode: defaultdict(list, one) for mode, one in state["pending"].items()})
        if state["tokens"] is not None:
            self._trainer._total_train_tokens = state["tokens"]
