"""JAX arrays and PRNG keys: describing them, and copying their bits out and back.

Each is stored as a NumPy array within a tag of its own, so that it can be read without JAX.
"""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from wdcp.codec.workers import Workers
from wdcp.format.dtypes import ITEM_BYTES
from wdcp.format.part import Box, Shape
from wdcp.format.records import Hasher
from wdcp.format.tree import OBJECT, Node, Path, unknown_tag
from wdcp.training.adapters.base import Buffer, is_instance, unstorable
from wdcp.training.adapters.jax import nodes
from wdcp.training.adapters.numpy import arrays as numpy_arrays
from wdcp.training.save.flatten import Flattener

_WORTH_A_THREAD = 1 << 19

logger = logging.getLogger("wdcp")

allocate = numpy_arrays.allocate


def flatten(value: Any, path: Path, flat: Flattener) -> Node | None:
    if isinstance(value, jax.Array):
        return _flatten_array(value, path, flat, trainable="params" in path)
    if isinstance(value, jax.ShapeDtypeStruct):
        hint = "Initialise it if the run has no checkpoint to resume from."
        raise unstorable(path, "a ShapeDtypeStruct, which has no values", hint)
    if is_instance(value, "optax", "GradientTransformation"):
        hint = "Put the state that its init() and update() return in its place."
        raise unstorable(path, "an optax optimizer, which holds no state", hint)
    if nodes.is_variable(value):
        held = nodes.held_by(value)
        if isinstance(held, jax.Array) and is_instance(value, "flax.nnx", "Param"):
            return _flatten_array(held, path, flat, trainable=True)
        return flat.flatten(held, path)
    if nodes.is_node(value):
        return [OBJECT, type(value).__name__, flat.flatten(nodes.children(value), path), None]
    return None


def _flatten_array(array: Any, path: Path, flat: Flattener, *, trainable: bool) -> Node:
    if isinstance(array, jax.core.Tracer):
        raise unstorable(path, "a tracer, which has no values", "Save outside jax.jit.")
    if array.is_deleted():
        raise unstorable(
            path,
            "a deleted array, probably because a step has donated it",
            "Put what each step returns back into the state before that step is saved.",
        )
    data = jax.random.key_data(array) if is_key(array) else array
    if (dtype := _name(data.dtype)) not in ITEM_BYTES:
        raise unstorable(path, f"an array of type {dtype}", "Cast it, or view it as integers.")
    if not data.sharding.addressable_devices:
        hint = "Put it in the state only on the processes that hold some of it."
        raise unstorable(path, "on none of this process's devices", hint)
    node = ["numpy.array", flat.add("jax", data, path, dtype, trainable=trainable)]
    if data is not array:
        return ["jax.key", node, str(jax.random.key_impl(array))]
    return ["jax.array", node, bool(array.weak_type)]


def build(tag: str, children: list[Any]) -> Any:
    """Return a JAX array, unless JAX would change its dtype. It may be on its devices already."""
    match tag, children:
        case "jax.key", [data, str(implementation)]:
            return jax.random.wrap_key_data(data, impl=implementation)
        case "jax.array", [data, bool(is_weak)]:
            if not fits_jax(data):
                return data
            array = data if isinstance(data, jax.Array) else jax.device_put(data)
            return _as_weak(array) if is_weak else array
    raise unknown_tag(tag)


def _as_weak(array: Any) -> Any:
    """Give an array the weak type of a Python number. JAX has no public function for this."""
    try:
        from jax._src.lax.lax import _convert_element_type
    except ImportError:
        logger.warning("With this JAX, a weakly typed array comes back with a fixed dtype.")
        return array
    return _convert_element_type(array, array.dtype, weak_type=True)


def fits_jax(array: Any) -> bool:
    """Return False for a 64-bit array, which JAX would round unless `jax_enable_x64` is set."""
    return bool(jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype)


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def sharding_of(array: Any) -> Any | None:
    """Return where a live or abstract array must lie, or None if JAX is free to move it."""
    sharding = array.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # `jax.eval_shape` keeps the names of the current mesh's axes, but not its devices.
        mesh = jax.sharding.get_mesh()
        is_current = not mesh.empty and mesh.abstract_mesh == sharding.mesh
        return sharding.update(mesh=mesh) if is_current else None
    return sharding if getattr(array, "committed", True) else None


def identity(value: Any) -> Hashable | None:
    return ("jax", id(value)) if isinstance(value, jax.Array) else None


def version(value: Any) -> None:
    return None


def digest(value: Any) -> bytes:
    return Hasher(np.asarray(value).tobytes()).digest()


@contextmanager
def copier(deferred: Sequence[Any] = ()) -> Iterator[Callable[[Any, Buffer], None]]:
    """Start all the transfers to the host, and only then wait for each."""
    copies: list[tuple[Any, Any]] = []

    def start(array: Any, buffer: Buffer) -> None:
        if isinstance(array, np.ndarray):  # A block of an array that other processes hold too.
            copies.append((buffer.native, array))
            return
        for box, shard in local_shards(array).items():
            shard.copy_to_host_async()
            copies.append((within(buffer.native, box), shard))

    yield start
    large = []
    for target, shard in copies:
        if target.nbytes < _WORTH_A_THREAD:
            np.copyto(target, np.asarray(shard))
        else:
            large.append((target, np.asarray(shard)))
    if large:  # NumPy copies on one core, which cannot use all of the memory's bandwidth.
        with Workers() as workers:
            deque(workers.map(lambda pair: np.copyto(*pair), large), maxlen=0)


def local_shards(array: Any) -> dict[Box, Any]:
    """Return one copy of each block that this process's devices hold."""
    if len(array.sharding.device_set) == 1:
        return {Box((0,) * array.ndim, array.shape): array}
    boxes = local_boxes(array.sharding, array.shape)
    return {boxes[shard.device]: shard.data for shard in array.addressable_shards}


@lru_cache(maxsize=1024)
def local_boxes(sharding: Any, shape: Shape) -> dict[Any, Box]:
    """Return the block that each of this process's devices holds."""
    indexes = sharding.addressable_devices_indices_map(shape)
    return {device: box_of(index, shape) for device, index in indexes.items()}


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    ranges = [range(side)[cut] for cut, side in zip(index, shape, strict=True)]
    return Box(tuple(one.start for one in ranges), tuple(map(len, ranges)))


def within(values: Any, box: Box) -> Any:
    """Return a view of a block of a NumPy array."""
    return values[*box.slices(), ...]


@lru_cache(maxsize=64)
def _name(dtype: Any) -> str:
    return str(dtype.name)  # Asking a dtype for its name is slow.
