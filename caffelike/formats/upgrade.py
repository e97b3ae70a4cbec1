"""Older spellings in nets and solvers, rewritten in place to today's."""

from caffelike import glog
from caffelike.errors import error_context, require
from caffelike.formats import binary, prototxt, wire
from caffelike.formats.kinds import kind_of
from caffelike.formats.metadata import as_comments, read_metadata
from caffelike.formats.old_layers import upgrade_layers
from caffelike.formats.schema import LayerParameter, NetParameter, SolverParameter

# In the order of the SolverType enum.
SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")


def upgrade_solver(solver: SolverParameter) -> None:
    if solver.HasField("solver_type"):
        require(not solver.HasField("type"), "give either type or solver_type, not both")
        solver.type = SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")
        glog.note(f'Reading solver_type as type: "{solver.type}"')


def upgrade_net(net: NetParameter) -> None:
    if net.layers:
        upgrade_layers(net)
    if net.input:
        _inputs_to_layer(net)
    for layer in net.layer:
        # Early BatchNorm needed three param blocks, whose settings Caffe now overrides.
        if len(layer.param) == 3 and kind_of(layer).has_statistics:
            for param in layer.param:
                param.lr_mult = param.decay_mult = 0


def upgraded_file(path: str) -> tuple[bytes, bool]:
    """The content of a net, solver or model in today's format, and whether it is text."""
    is_text = not binary.is_model(path)
    if not is_text:
        error = f"{path}: its format has only one version; `caffelike export` converts it"
        require(binary.format_of(path) == "protobuf", error)
        message = binary.read_net(path)
    else:
        text = prototxt.read_text(path)
        kind = SolverParameter if prototxt.is_solver(text) else NetParameter
        message = prototxt.parse(text, kind, path)
    with error_context(path):
        require(message.ListFields(), "the file is empty")
        nets = [message]
        if isinstance(message, SolverParameter):
            upgrade_solver(message)
            nets = [message.net_param, message.train_net_param, *message.test_net_param]
        for net in nets:
            upgrade_net(net)
    if is_text:
        return (prototxt.render(message) + as_comments(read_metadata(path))).encode(), True
    return wire.serialize(message), False


def _inputs_to_layer(net: NetParameter) -> None:
    layer = LayerParameter(name="input", type="Input", top=net.input)
    if net.input_shape:
        require(len(net.input_shape) >= len(net.input), "give one input_shape for each input")
        layer.input_param.shape.extend(net.input_shape[: len(net.input)])
    elif net.input_dim:
        require(len(net.input_dim) >= 4 * len(net.input), "give four input_dim for each input")
        for start in range(0, 4 * len(net.input), 4):
            layer.input_param.shape.add(dim=net.input_dim[start : start + 4])
    if layer.input_param.shape:
        net.layer.insert(0, layer)
    for field in ("input", "input_shape", "input_dim"):
        net.ClearField(field)
