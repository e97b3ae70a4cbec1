"""Which axes of a net are free, found by trying other input shapes on the layers' shape rules."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product

from caffelike.errors import InputError, error_context, require
from caffelike.export.plan import Plan
from caffelike.formats.blobs import Shape
from caffelike.graph.model import Value
from caffelike.layers.onnx_writer import UNNAMED, Dims
from caffelike.layers.recurrent import Recurrent

Shapes = dict[Value, Shape]
# For each input that has a certain free axis, its position.
Places = Mapping[Value, int]

_MOST_GUESSES = 200
# Nets that join up- and downsampled branches take only some sizes.
_GROWTHS = (5, 8, 16, 32, 64, 96, 128, 1024)


class Axes:
    """The batch axis is free if the net allows. Otherwise `batch_error` says why it is not."""

    def __init__(self, plan: Plan, *, free_batch: bool = True) -> None:
        self.plan, self.batch_error = plan, ""
        self.free: dict[str, Places] = {}
        self.declared = self.shapes({})
        self._trials: list[Shapes] = []
        self._growths: dict[str, int] = {}
        if free_batch:
            self._free_batch()
        if any(step.layer.varying_axis is not None for step in plan.steps):
            with suppress(InputError):
                self._trials.append(self.shapes({}, vary=True))

    def shapes(self, growths: Mapping[str, int], *, vary: bool = False) -> Shapes:
        """Those of all values when free axes grow."""
        inputs = {value: list(value.shape) for value in self.plan.inputs}
        for name, growth in growths.items():
            for value, axis in self.free[name].items():
                inputs[value][axis] += growth
        shapes = self._propagate({value: tuple(dims) for value, dims in inputs.items()}, vary)
        for step in [] if "time" in growths else self.plan.steps:
            if isinstance(step.layer, Recurrent):
                is_same = shapes[step.bottoms[0]][0] == step.layer.steps
                require(is_same, f"{step.place}: its number of timesteps is fixed, as in Caffe")
        return shapes

    def _propagate(self, shapes: Shapes, vary: bool) -> Shapes:
        for step in self.plan.graph.steps:
            tops = [shapes.get(top, top.shape) for top in step.tops]
            if step.bottoms:
                with error_context(step.place):
                    tops = step.layer.reshape(*(shapes[value] for value in step.bottoms))
            if vary and (axis := step.layer.varying_axis) is not None:
                tops = [(*top[:axis], top[axis] + 1, *top[axis + 1 :]) for top in tops]
            shapes.update(zip(step.tops, tops, strict=True))
        for operation in self.plan.operations:
            if operation.rereads:
                shapes[operation.tops[0]] = shapes[operation.bottoms[1]]
        return shapes

    def _free(self, name: str, places: Places, growths: Sequence[int]) -> str:
        """Free an axis if some growth of it fits. Otherwise return the first error."""
        self.free[name], errors = places, []
        for growth in growths:
            try:
                self._trials.append(self.shapes({name: growth}))
                self._growths.setdefault(name, growth)
            except InputError as error:
                errors.append(str(error))
        if name in self._growths:
            return ""
        del self.free[name]
        return errors[0]

    def length(self, name: str) -> int:
        value, axis = next(iter(self.free[name].items()))
        return value.shape[axis]

    def inputs_for(self, batch: int) -> dict[str, Shape]:
        """The inputs' shapes at that batch size."""
        if "batch" in self.free:
            shapes = self.shapes({"batch": batch - self.length("batch")})
        else:
            shapes = self.declared
            firsts = [value.shape[:1] for value in self.plan.inputs[:1]]
            require(firsts == [(batch,)], self.batch_error or "no input has a batch axis")
        return {value.name: shapes[value] for value in self.plan.inputs}

    def _free_batch(self) -> None:
        for step in self.plan.steps:
            if step.layer.batch_axis is None:  # Or one of its other inputs would pass for a batch.
                self.batch_error = f"{step.place}: it takes one image"
                return
        for length, places in islice(self._batch_guesses(), _MOST_GUESSES):
            error = self._free("batch", places, [1, length, 64 * length])
            self.batch_error = error and (self.batch_error or error)
            if not error:
                return

    def _batch_guesses(self) -> Iterator[tuple[int, Places]]:
        """A recurrent net's batch is its streams, on the second axis of most of its inputs."""
        inputs = [value for value in self.plan.inputs if value.shape]
        streams = [(x.bottoms[0].shape[1], (1, 0)) for x in self.plan.steps if x.layer.batch_axis]
        for length, order in dict.fromkeys([*streams, *((v.shape[0], (0,)) for v in inputs)]):
            choices = [
                [axis for axis in order if value.shape[axis : axis + 1] == (length,)] + [None]
                for value in inputs
            ]
            for axes in islice(product(*choices), _MOST_GUESSES // 4):
                places = {v: axis for v, axis in zip(inputs, axes, strict=True) if axis is not None}
                if places:
                    yield length, places

    def free_image_size(self) -> None:
        """Of the first input that holds images, and of those of the same size."""
        images = [value for value in self.plan.inputs if len(value.shape) == 4]
        require(images, f"{self.plan.graph.source}: --free-size: no input has four axes")
        alike = [value for value in images if value.shape[2:] == images[0].shape[2:]]
        for axis, name in ((2, "height"), (3, "width")):
            length = images[0].shape[axis]
            growths = [*_GROWTHS, length, max(1, length - 1)]
            if error := self._free(name, dict.fromkeys(alike, axis), growths):
                raise InputError(f"{error}; so --free-size cannot free the {name}")

    def free_time(self) -> None:
        timed = [value for value, axis in self.free.get("batch", {}).items() if axis == 1]
        if timed:
            self._free("time", dict.fromkeys(timed, 0), [2])

    def dims(self, value: Value) -> Dims:
        def lengths(of: Value, axis: int) -> tuple[int, ...]:
            return tuple(shapes[of][axis] for shapes in (self.declared, *self._trials))

        names = {lengths(*next(iter(places.items()))): name for name, places in self.free.items()}
        found = [lengths(value, axis) for axis in range(len(value.shape))]
        return tuple(seen[0] if len(set(seen)) == 1 else names.get(seen, UNNAMED) for seen in found)

    def shapes_from(self, inputs: Shapes) -> Shapes:
        """Those of all values. Only free axes may differ from the declared ones."""
        lengths: dict[str, int] = {}
        for value, shape in inputs.items():
            dims = self.dims(value)
            fitting = [
                dim if isinstance(dim, int) else lengths.setdefault(dim, length)
                for dim, length in zip(dims, shape, strict=False)
            ]
            require(len(dims) == len(shape) and shape == tuple(fitting), f"{shape} is not {dims}")
        return self._propagate(dict(inputs), vary=False)

    def examples(self, least_batch: int = 1) -> list[Shapes]:
        """Two small batches that leave no blob empty, the second with the other free axes grown."""
        grown = {name: growth for name, growth in self._growths.items() if name != "batch"}
        if "batch" not in self.free:
            return [self.declared, self.shapes(grown)] if grown else [self.declared]
        length = self.length("batch")
        examples: list[Shapes] = []
        sizes = [*range(least_batch, least_batch + 4), length, length + self._growths["batch"]]
        for size in dict.fromkeys(sizes):
            with suppress(InputError):
                shapes = self.shapes({"batch": size - length} | (grown if examples else {}))
                examples += [shapes] if size >= length or all(map(all, shapes.values())) else []
            if len(examples) == 2:
                break
        return examples
