"""What diff names as the cause, and what it makes of one seed, of scores and of prototxts."""

import json
from pathlib import Path

import pytest

from caffelike import InputError
from caffelike.logs import compare, compare_prototxts, read_log
from tests import nets, workspace
from tests.logs.made import (
    NET,
    SOLVER,
    a_test,
    display,
    echo,
    echoes,
    line,
    lines,
    solver,
    training,
)

DROPOUT = NET + nets.in_place("Dropout", "conv")
HDF5 = 'layer { name: "d" type: "HDF5Data" top: "x" hdf5_data_param { shuffle: %s } }'


def seeded(loss, net=NET, start="Use CPU.", fork="", **fields):
    settings = solver(**{"random_seed": 1} | fields) + fork
    return (
        line(start)
        + echoes(settings, echo(net))
        + display(0, loss)
        + training(1, start=20, end=199)
    )


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (2.45, {}),
        (2.45, {"start": "Using GPUs 0"}),
        (2.45, {"net": DROPOUT}),
        (2.45, {"net": DROPOUT, "start": "Using GPUs 0"}),
        (2.401, {"net": HDF5 % "false"}),
    ],
)
def test_one_seed_gives_one_first_loss(read, loss, options):
    result = compare(read(seeded(2.4, **options)), read(seeded(loss, **options)))
    assert result.first_iteration == 0
    assert result.cause.startswith("other data or other first weights")


@pytest.mark.parametrize(
    "options",
    [
        {"random_seed": -1},
        {"net": DROPOUT, "start": "Masks come from the torch generator"},
        {"start": "Using GPUs 0, 1"},
        {"start": "Training on 2 ranks, each with the whole batch size"},
        {"start": "Computing in bf16"},
        {"fork": "own_field: 1\n"},
        {"fork": "min_lr: 0\n"},
        {"net": 'layer { name: "d" type: "ImageData" top: "x" }'},
        {"net": 'layer { name: "d" type: "Python" top: "x" }'},
        {"net": HDF5 % "true"},
    ],
    ids=str,
)
def test_runs_that_need_not_draw_alike_may_start_apart(read, options):
    assert compare(read(seeded(2.4, **options)), read(seeded(2.43, **options))).consistent


def test_first_losses_are_compared_only_between_runs_with_the_same_masks(read):
    on_gpu, on_cpu = seeded(2.4, DROPOUT, "Using GPUs 0"), seeded(2.43, DROPOUT)
    assert compare(read(on_gpu), read(on_cpu)).consistent
    as_on_gpu = on_cpu + line("Masks come from the cuRAND generator")
    assert compare(read(on_gpu), read(as_on_gpu)).first_iteration == 0


def test_rounding_other_seeds_and_other_tests_may_move_the_first_loss(read):
    assert compare(read(seeded(2.4)), read(seeded(2.40002))).consistent
    assert compare(read(seeded(2.4)), read(seeded(2.45, random_seed=2))).consistent
    other_tests = seeded(2.45, DROPOUT, test_iter=[5])
    assert compare(read(seeded(2.4, DROPOUT)), read(other_tests)).consistent


def test_a_seed_that_we_picked_counts(read):
    picked = seeded(
        2.45, random_seed=-1, start="No random_seed is set; --set random_seed=1 repeats"
    )
    assert not compare(read(seeded(2.4)), read(picked)).consistent


def deeper(count):
    added = (
        f'layer {{ name: "r{n}" type: "TanH" bottom: "conv" top: "conv" }}' for n in range(count)
    )
    return NET.replace(nets.classify("conv"), "".join(added) + nets.classify("conv"))


CURVE = training(1, end=100)


@pytest.mark.parametrize(
    ("fields", "net", "body", "cause"),
    [
        (
            {"type": "Nesterov"},
            deeper(5),
            CURVE,
            '5 layers from "r0" to "r4" are absent in A, 5 TanH in B',
        ),
        (
            {},
            NET.replace("batch_size: 4", "batch_size: 8").replace(
                '"Convolution"', '"Convolution" param { lr_mult: 10 }'
            ),
            display(0, 2.5) + display(20, "nan"),
            "param[0].lr_mult",
        ),
        ({"base_lr": 0.011, "momentum": 0}, NET, CURVE, "momentum"),
        ({"base_lr": 0.1, "iter_size": 2}, NET, CURVE, "base_lr"),
        # The rates have not yet parted.
        (
            {"lr_policy": "step", "gamma": 0.1, "stepsize": 500, "iter_size": 2},
            NET,
            CURVE,
            "iter_size",
        ),
        # The very first loss differs, which no update can explain.
        (
            {"base_lr": 0.1},
            NET.replace("scale: 0.01", "scale: 0.04"),
            display(0, 87),
            "transform_param.scale",
        ),
    ],
    ids=["layers", "lr_mult", "momentum", "rate", "schedule", "first loss"],
)
def test_the_cause_is_the_difference_with_the_largest_effect(read, fields, net, body, cause):
    a, b = echoes(SOLVER, echo(NET)) + CURVE, echoes(solver(**fields), echo(net)) + body
    result = compare(read(a), read(b))
    assert cause in result.cause
    assert len(result.differences) > 1


def test_the_depth_shows_beyond_a_cut_echo(read):
    def built(depth):
        layers = (lines(f"Creating Layer c{n}", "Top shape: 4 2 (8)") for n in range(depth))
        return (
            line("Creating training net.") + "".join(layers) + line("Network initialization done.")
        )

    assert (
        "number of layers is 3 in A, 9 in B"
        in compare(*(read(built(n) + CURVE) for n in (3, 9))).cause
    )


def test_printed_rates_stand_for_a_missing_echo_among_the_causes(read):
    def run(batch, rate, loss):
        shapes = lines(
            "Creating training net.", "Creating Layer d", f"Top shape: {batch} 1 ({batch})"
        )
        return read(shapes + display(0, 2, rate) + display(1, loss, rate))

    result = compare(run(128, 0.1, "nan"), run(96, 0.01, 2))
    assert [change.field for change in result.differences] == ["base_lr", "batch_size"]


def test_curves_are_not_said_to_end_where_they_were_last_compared(read):
    def run(*tests):
        return read(
            "".join(display(at, 1) + a_test(at, loss=2) * (at in tests) for at in range(0, 101, 10))
        )

    text = compare(run(0, 10, 100), run(0, 10)).as_text()
    assert "train loss  ends near 1" in text
    assert "test loss   is last compared at iteration 10" in text
    assert "usable values: test loss" in compare(run(0, 100), run(0)).as_text()


@pytest.mark.shared
def test_the_deeper_resnet_of_the_corpus_is_told_by_its_layers():
    folder = workspace.SHARED / "corpus/logs/yihui-he__resnet-cifar10-caffe"
    result = compare(*map(read_log, sorted(folder.glob("*2018*"))))
    assert "layers" in result.cause


def scored(*batches, means=True):
    listed = (f"Batch {n}, accuracy = {value}" for n, value in enumerate(batches))
    mean = sum(batches) / len(batches)
    ending = lines("Loss: 0", f"accuracy = {mean:g}") if means else ""
    return lines(f"Running for {len(batches)} iterations.", *listed) + ending


def test_caffe_test_gives_its_batches_and_their_means(read):
    log = read(scored(0.5, 1))
    assert (log.train.iteration.tolist(), log.train.outputs["accuracy"].tolist()) == (
        [0, 1],
        [0.5, 1],
    )
    assert (log.test.outputs["accuracy"].tolist(), log.test.loss.tolist()) == ([0.75], [0])


def test_the_same_batches_must_score_the_same(read):
    a = read(scored(0.8, 0.9, 0.7, 0.9))
    assert compare(a, read(scored(0.9, 0.8, 0.9, 0.7, means=False))).consistent
    assert "0.825 in A, 0.8225 in B" in compare(a, read(scored(0.8, 0.9, 0.7, 0.89))).cause
    assert compare(a, read(scored(0.8, 0.9, 0.7))).consistent
    assert not compare(a, read(scored(0.1, 0.2, 0.1))).consistent
    with pytest.raises(InputError, match=r"of caffe test, and .* of caffe train"):
        compare(a, read(CURVE))


def test_a_test_after_the_training_does_not_replace_it(read):
    log = read(CURVE + line("Use CPU.") + scored(0.5, 1))
    assert compare(log, read(CURVE)).lockstep.last == 100
    assert "left out" in log.warnings[0]


def test_our_own_scores_and_timings_are_read(project, saved):
    project.train()
    flags = "--model", "net.prototxt", "--weights", "run_iter_4.caffemodel", "--iterations", 2
    test, time = (saved(project.command(verb, *flags).log) for verb in ("test", "time"))
    scores, times = read_log(test), read_log(time)
    mean = scores.train.outputs["loss"].mean()
    assert scores.test.outputs["loss"].tolist() == [pytest.approx(mean, 1e-5)]
    assert times.train.iteration.tolist() == [1, 2]
    assert {"loss forward", "loss backward", "Forward-Backward"} < set(times.test.outputs)
    wider = saved(time.read_text().replace("num_output: ", "num_output: 1"))
    codes = [
        project.command("diff", *pair).code for pair in ((test, test), (time, time), (time, wider))
    ]
    assert codes == [0, 0, 1]
    assert project.command("plot", test, "-o", "test.svg").code == 0


STAGED = 'layer { name: "s" type: "%s" bottom: "conv" top: "s" include { stage: "late" } }'
TESTED = 'layer { name: "t" type: "%s" bottom: "conv" top: "t" include { phase: TEST } }'


@pytest.mark.parametrize(
    ("a", "b", "places"),
    [
        (NET, "# A comment\n" + echo(NET).replace("kernel_size: 3", "kernel_h: 3 kernel_w: 3"), []),
        (NET, NET.replace("scale: 0.01", "scale: 1"), ['train net, layer "data"']),
        (NET + TESTED % "ReLU", NET + TESTED % "TanH", ['test net, layer "t"']),
        (NET + STAGED % "ReLU", NET + STAGED % "TanH", ['train net (stage late), layer "s"']),
        (
            'input: "x" input_dim: [1, 3, 8, 8]',
            'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [1, 3, 8, 8] }}}',
            [],
        ),
        (SOLVER, SOLVER + 'type: "SGD" snapshot: 5', []),
        (SOLVER, SOLVER + "own_field: 5", ["solver"]),
    ],
    ids=["spelling", "scale", "phase", "stage", "old input", "solver", "fork"],
)
def test_prototxts_are_compared_by_meaning(saved, a, b, places):
    result = compare_prototxts(saved(a), saved(b))
    assert [change.place for change in result.changes if change.matters] == places


def test_solvers_are_compared_with_their_nets(project):
    Path("other.prototxt").write_text(nets.PERCEPTRON.replace("num_output: ", "num_output: 1", 1))
    for name in "other", "lost":
        Path(f"{name}_solver.prototxt").write_text(project.SOLVER.replace("net.", f"{name}."))
    same = project.command("diff", "solver.prototxt", "solver.prototxt")
    assert (same.code, same.log, "the same in solver, train net" in same.printed) == (0, "", True)
    result = project.command("diff", "solver.prototxt", "other_solver.prototxt", "--json")
    first = json.loads(result.printed)["changes"][0]
    assert (result.code, first["field"]) == (1, "inner_product_param.num_output")
    for other in "lost_solver.prototxt", "net.prototxt":
        assert project.command("diff", "solver.prototxt", other).code == 2
