"""The code that feeds a port: batches for its training."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from caffelike import glog
from caffelike.data.transform import Transform
from caffelike.errors import InputError, require
from caffelike.export.port.syntax import Source as Code
from caffelike.export.port.syntax import call, literal
from caffelike.formats.blobs import Array
from caffelike.formats.schema import FillerParameter
from caffelike.layers.sources import PortedDataset, Source
from caffelike.paths import Paths

# Puts an array into a file of the port, and gives the code of its path.
_Store = Callable[[str, Array], Code]


def _located(paths: Paths, written: str) -> Code:
    """Where it is, or else where it would be."""
    path = paths.mapped(written)
    with suppress(InputError):
        path = paths.find(written)
    return Code(f"ROOT / {literal(path)}")


def batch_lines(layers: Iterable[Source], store: _Store) -> list[str]:
    """The lines of a function that returns the batches of these layers, joined."""
    each = [_lines(layer, store) for layer in layers]
    if len(each) == 1:
        return [*each[0][:-1], f"return {each[0][-1]}"]
    lines = [line for *own, last in each for line in [*own, f"sources.append({last})"]]
    return ["sources: list[Batches] = []", *lines, "return joined_batches(*sources)"]


def _lines(layer: Source, store: _Store) -> list[str]:
    """Statements, and last an expression."""
    ported = layer.ported()
    if not isinstance(ported, PortedDataset):
        tops = [(shape, Code(f"lambda top: {filler_call(f, 'top')}")) for shape, f in ported or []]
        return [call("filled_batches", *tops)]
    lines, arguments = [], [_located(layer.paths, layer.param.source)]
    options: dict[str, tuple[object, object]] = {
        name: (value, None) for name, value in ported.options.items() if value is not None
    }
    if is_transformed := "transform_param" in layer.blocks:
        lines.append(f"transform = {_transform(layer, store)}")
        arguments.append(Code("transform"))
    reader = _decoder(layer) if ported.decodes else None
    if options.pop("float_labels", None):
        reader = call("partial", Code("float_labels"), read=(reader, None))
    arguments += [reader] if reader else []
    if ported.listed:
        arguments.append(Code("ROOT"))
        options |= _prefixes(layer, ported)
    lines.append(f"dataset = {call(ported.name, *arguments, **options)}")
    loader = f"dataset, batch_size={layer.param.batch_size}"
    if ported.sampling is not None:
        sampling = {name: (value, 0) for name, value in ported.sampling.items()}
        lines.append(f"sampler = {call('EndlessSampler', Code('len(dataset)'), **sampling)}")
        loader += ", sampler=sampler"
    batches = f"prefetched(DataLoader({loader}))"
    lacks_labels = is_transformed and len(layer.spec.top) == 1
    return [*lines, f"without_labels({batches})" if lacks_labels else batches]


def _transform(layer: Source, store: _Store) -> Code:
    param = layer.spec.transform_param
    return call(
        "DataTransformer",
        mean_values=(list(param.mean_value), []),
        mean_image=(_mean_image(layer, store) if param.mean_file else None, None),
        scale=(param.scale, 1),
        crop=(param.crop_size, 0),
        random_crop=(bool(param.crop_size and layer.in_train_phase), False),
        mirror=(param.mirror, False),
    )


def _mean_image(layer: Source, store: _Store) -> Code:
    """A file that is not at hand now is read when the port trains."""
    param = layer.spec.transform_param
    with suppress(InputError):
        if (mean := Transform(param, False, layer.paths).mean_image) is not None:
            return call("np.load", store("mean", mean))
    return call("read_blob", _located(layer.paths, param.mean_file))


def _decoder(layer: Source) -> Code:
    param = layer.spec.transform_param
    if param.force_color or param.force_gray:
        return call("partial", Code("decode_datum"), colour=(param.force_color, None))
    return Code("decode_datum")


def _prefixes(layer: Source, ported: PortedDataset) -> dict[str, tuple[str, str]]:
    """What a listed name must get at its start to lead to its file, and what it must lose."""
    assert ported.listed
    written, found = "", layer.paths.mapped(ported.folder)
    with suppress(InputError), glog.collected_warnings():
        source = layer.paths.find(layer.param.source)
        name = ported.listed(source)[0]
        written, found = name.replace("\\", "/"), layer.paths.mapped(ported.folder + name)
        [found] = layer.paths.find_all([ported.folder + name], os.path.dirname(source))
    # The names of a list all move alike, so what is left of one holds for all.
    while written and written[-1:] == found[-1:]:
        written, found = written[:-1], found[:-1]
    return {"prefix": (found, ""), "written_prefix": (written, "")}


def filler_call(filler: FillerParameter, target: str) -> str:
    tensor = Code(target)
    match filler.type:
        case "constant" if filler.value in (0, 1):
            return call("nn.init.ones_" if filler.value else "nn.init.zeros_", tensor)
        case "constant":
            return call("nn.init.constant_", tensor, filler.value)
        case "uniform":
            return call("nn.init.uniform_", tensor, filler.min, filler.max)
        case "gaussian" if filler.sparse < 0:
            return call("nn.init.normal_", tensor, mean=(filler.mean, 0), std=(filler.std, 1))
        case "gaussian":
            return call("sparse_normal_", tensor, filler.mean, filler.std, filler.sparse)
        case "xavier" | "msra":
            mode = filler.VarianceNorm.Name(filler.variance_norm)
            return call(f"{filler.type}_", tensor, mode=(mode, "FAN_IN"))
    names = {"bilinear": "bilinear_", "positive_unitball": "positive_unitball_"}
    require(filler.type in names, f"train.py has no filler {filler.type!r}; give --model alone")
    return call(names[filler.type], tensor)
