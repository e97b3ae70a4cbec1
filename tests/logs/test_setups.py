import pytest

from caffelike.formats import prototxt
from caffelike.formats.differences import differences
from caffelike.formats.schema import NetParameter
from caffelike.logs import compare
from tests import nets
from tests.logs.made import NET, SOLVER, echo, echoes, lines, solver, training

CURVE = training(1, end=100)


@pytest.fixture
def changes(read):
    """The fields that differ, and those that are only noted."""

    def between(a, b):
        result = compare(read(a + CURVE), read(b + CURVE))
        assert result.consistent == (not result.differences)
        noted = [change.field for change in result.changes if not change.matters]
        return [change.field for change in result.differences], noted

    return between


@pytest.mark.parametrize(
    "field",
    [{"weight_decay": 0.0006}, {"iter_size": 2}, {"type": "Nesterov"}, {"clip_gradients": 5}],
)
def test_solver_fields_that_affect_training_are_differences(changes, field):
    a, b = solver(weight_decay=0.0005), solver(**{"weight_decay": 0.0005} | field)
    assert changes(echoes(a), echoes(b)) == (list(field), [])


@pytest.mark.parametrize(
    "field",
    [
        *({"random_seed": 3}, {"solver_mode": "CPU"}, {"device_id": 1}, {"display": 7}),
        *({"snapshot": 5}, {"snapshot_prefix": "x"}, {"net": "x"}, {"test_interval": 5}),
        *({"max_iter": 5}, {"gamma": 0.5}, {"momentum2": 0.5}),
    ],
)
def test_other_solver_fields_are_noted(changes, field):
    assert changes(echoes(), echoes(solver(**field))) == ([], list(field))


def test_max_iter_shapes_the_poly_schedule(changes):
    a, b = (solver(lr_policy="poly", max_iter=end) for end in (1000, 2000))
    assert changes(echoes(a), echoes(b)) == (["max_iter"], [])


def test_defaults_and_old_spellings_are_no_change(changes):
    a = solver(solver_type="NESTEROV", iter_size=1, train_state={"level": 0, "stage": [""]})
    assert changes(echoes(a), echoes(solver(type="Nesterov"))) == ([], [])


def test_a_forks_fields_count(changes):
    a, b = (f'{SOLVER}min_lr: {x}\neval_type: "{x}"\n' for x in (1, 2))
    assert changes(echoes(a), echoes(b)) == (["min_lr"], ["eval_type"])
    a, b, c = (
        f'layer {{\n name: "x"\n own_param {{\n size: {size}\n map_file: "{file}"\n }}\n}}\n'
        for size, file in ((1, "a"), (1, "b"), (2, "b"))
    )
    assert changes(echoes(train_net=a), echoes(train_net=b)) == ([], [])
    assert changes(echoes(train_net=b), echoes(train_net=c)) == (["own_param"], [])


@pytest.mark.parametrize(
    ("old", "new", "differing", "noted"),
    [
        ("kernel_size: 3", "kernel_h: 3 kernel_w: 3 stride: 1 pad: 0 group: 1", [], []),
        ('type: "Convolution"', 'type: "Convolution" param { name: "w" lr_mult: 1 }', [], []),
        (
            '"SoftmaxWithLoss"',
            '"SoftmaxWithLoss" loss_weight: 1 loss_param { normalize: 1 }',
            [],
            [],
        ),
        ('"xavier"', '"xavier" std: 0.1', [], []),
        ("mean_value: 120", "mean_value: [120, 120, 120]", [], []),
        ('"data/colour"', '"elsewhere"', [], ["data_param.source"]),
        ("kernel_size: 3", "kernel_size: 3 engine: CUDNN", [], ["convolution_param.engine"]),
        ('"conv"', '"first"', [], ["name"]),
        ("scale: 0.01", "scale: 0.02", ["transform_param.scale"], []),
        ("mean_value: 120", 'mean_value: 120 mean_file: "m"', ["transform_param.mean_file"], []),
        ("batch_size: 4", "batch_size: 8", ["data_param.batch_size"], []),
        ("kernel_size: 3", "kernel_h: 3 kernel_w: 5", ["convolution_param.kernel_size"], []),
        ('"Convolution"', '"Convolution" param { } param { lr_mult: 2 }', ["param[1].lr_mult"], []),
        ('"ReLU"', '"TanH"', ["type"], []),
        (nets.in_place("ReLU", "conv"), "", ['layer "conv_relu"'], []),
        ('"InnerProduct" bottom: "conv"', '"InnerProduct" bottom: "data"', ["the input"], []),
    ],
)
def test_nets_are_compared_by_meaning(changes, old, new, differing, noted):
    assert old in NET
    a, b = (echoes(train_net=echo(net)) for net in (NET, NET.replace(old, new)))
    assert changes(a, b) == (differing, noted)


def test_a_net_in_the_old_format_equals_its_upgrade(changes):
    old = """layers { name: "d" type: DATA top: "x" data_param { batch_size: 4 scale: 0.5 } }
        layers { name: "i" type: INNER_PRODUCT bottom: "x" top: "i" blobs_lr: 1 blobs_lr: 2 }"""
    new = """layer { name: "d" type: "Data" top: "y" data_param { batch_size: 4 }
        transform_param { scale: 0.5 } }
        layer { name: "i" type: "InnerProduct" bottom: "y" top: "i"
        param {} param { lr_mult: 2 } }"""
    assert changes(echoes(train_net=echo(old)), echoes(train_net=echo(new))) == ([], [])


def test_a_test_net_differs_in_its_input_but_not_in_its_batch(changes):
    changed = NET.replace("batch_size: 4", "batch_size: 8").replace("0.01", "1")
    a, b = (echoes(train_net=echo(NET), test_net=echo(net)) for net in (NET, changed))
    assert changes(a, b) == (["transform_param.scale"], ["data_param.batch_size"])


def test_a_cut_echo_is_compared_as_far_as_it_goes(changes):
    whole, other = echo(NET), echo(NET.replace("0.01", "1"))
    cut = whole[: whole.index("num_output: 5")] + "nu\n"
    assert changes(echoes(train_net=whole), echoes(train_net=cut)) == ([], [])
    assert changes(echoes(train_net=other), echoes(train_net=cut)) == (
        ["transform_param.scale"],
        [],
    )


def test_shapes_stand_in_for_a_missing_echo(changes):
    old, same, wider = (
        lines("Creating training net.", "Creating Layer fc", f"Top shape: {shape}")
        for shape in ("4 10 1 1 (40)", "4 10 (40)", "4 20 (80)")
    )
    assert changes(old, same) == ([], [])
    assert changes(old, wider) == (["the output shape"], [])


def test_a_resumed_runs_solver_is_compared_only_where_it_ran(read):
    first = echoes() + training(1, end=100)
    later = echoes(solver(momentum=0.5)) + training(1, start=100, end=200)
    assert compare(read(first), read(first + later)).consistent
    assert "momentum" in compare(read(echoes() + training(1, end=200)), read(first + later)).cause


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("kernel_size: 3", "kernel_h: 3 kernel_w: 3 stride: [1, 1] pad_h: 0 pad_w: 0", []),
        ("kernel_size: 3", "kernel_h: 3 kernel_w: 5", ["has kernel_size 3 in the net and 3, 5"]),
        ('"ReLU"', '"ELU" elu_param { alpha: 2 }', ['has type "ReLU" in the net and "ELU"']),
        (
            '"InnerProduct" bottom: "conv"',
            '"InnerProduct" bottom: "data"',
            ['has the input from "conv_relu" in the net and from "an input"'],
        ),
    ],
)
def test_a_models_definition_is_compared_as_diff_compares_nets(changes, old, new, found):
    texts = NET, NET.replace(old, new)
    said = differences(*(prototxt.parse(text, NetParameter, "test").layer for text in texts))
    assert [text.split(" ", 2)[2].removesuffix(" in the model") for text in said] == found
    assert bool(changes(*(echoes(train_net=echo(text)) for text in texts))[0]) == bool(found)
