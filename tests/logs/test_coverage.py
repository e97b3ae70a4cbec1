"""When diff cannot tell, and what it says of all that it leaves out."""

import json
import re

import pytest

from caffelike.logs import compare, compare_prototxts, plot_comparison, read_log
from tests import nets
from tests.logs.made import NET, a_test, display, echo, echoes, line, lines, solver, training

CURVE = training(1)


@pytest.fixture
def diff(read):
    return lambda a, b: compare(read(a), read(b))


def test_two_noisy_losses_are_inconclusive_everywhere(project, saved, diff):
    a, b = training(1, end=20), training(2)
    text = project.command("diff", saved(a), saved(b))
    assert (text.code, text.printed.partition(":")[0]) == (5, "INCONCLUSIVE")
    assert "consistent" not in text.printed.lower()
    found = json.loads(project.command("diff", saved(a), saved(b), "--json").printed)
    assert (found["verdict"], "share 2 of the 8" in found["reason"]) == ("inconclusive", True)
    result = diff(a, b)
    assert (result.consistent, result.different, result.first_iteration) == (False, False, None)
    assert plot_comparison(result).get_suptitle().startswith("Inconclusive: the logs share 2")


def scores(*values):
    return "".join(a_test(100 * at, accuracy=value) for at, value in enumerate(values))


def batches(*values):
    listed = (f"Batch {at}, accuracy = {value}" for at, value in enumerate(values))
    return lines("Running for 50 iterations.", *listed)


def start(test_loss, train_loss):
    return a_test(0, loss=test_loss) + display(0, train_loss)


def blank(log):
    return re.sub(r"\), loss = .*", "), loss = 0", log)


FLAT = [training(seed, speed=0, noise=0.01) for seed in (1, 2)]
DONE, SET_UP = line("Optimization Done."), echoes(train_net=echo(NET))
SHORT = {
    "eight losses": (training(1, end=140), training(2), "consistent"),
    "seven losses": (training(1, end=120), training(2), "inconclusive"),
    "lockstep": (training(1, end=20), CURVE, "consistent"),
    "no update": (training(1, end=0), CURVE, "inconclusive"),
    "no update, one set-up": (*[SET_UP + display(0, 2.45)] * 2, "consistent"),
    "guessing, one set-up": (*[SET_UP + start(2.30259, 2.30259)] * 2, "inconclusive"),
    "many classes, one set-up": (*[SET_UP + start(6.91228, 6.89773)] * 2, "consistent"),
    "many classes, two seeds": (
        *[SET_UP + start(x, 6.89773) for x in (6.91, 6.92)],
        "inconclusive",
    ),
    "the solver shows 0": (blank(CURVE), blank(training(2, speed=0.1)), "different"),
    "only nan": (*[display(0, 2.4) + display(20, "nan")] * 2, "inconclusive"),
    "guessing": (*[display(0, 2.30259) + display(20, 2.30259)] * 2, "inconclusive"),
    "gross gap": (display(0, 87), CURVE, "different"),
    "plateau": (*FLAT, "inconclusive"),
    "flat to the end": (FLAT[0] + DONE, FLAT[1] + DONE, "consistent"),
    "noise": (training(1, end=200, noise=1.5), training(2, end=200, noise=1.5), "inconclusive"),
    "four tests": (scores(0.1, 0.7, 0.8, 0.85), scores(0.11, 0.71, 0.79, 0.85), "consistent"),
    "two tests": (scores(0.1, 0.7), scores(0.1, 0.7), "inconclusive"),
    "two batches": (batches(0.5, 0.9), batches(*[0.7, 0.8] * 10), "inconclusive"),
}


@pytest.mark.parametrize("case", SHORT)
def test_consistency_needs_evidence(diff, case):
    a, b, verdict = SHORT[case]
    assert diff(a, b).verdict == diff(b, a).verdict == verdict


def run(start="Use CPU.", batch=4, iter_size=1, net=NET):
    net = net and echo(net.replace("batch_size: 4", f"batch_size: {batch}"))
    return lines(*start.split("\n")) + echoes(solver(iter_size=iter_size), net)


FOUR = "Using GPUs 0, 1, 2, 3"
NVIDIA = f"This is NVCaffe 0.17.0 started\n{FOUR}"
NORMED = NET + nets.in_place("BatchNorm", "conv")
BATCHES = {
    "four GPUs": (run(FOUR), run("Using GPUs 2"), "GPUs (each adds a batch) is 4 in A, 1 in B"),
    "our ranks": (run(), run("Use CPU.\nTraining on 2 ranks, each"), "is 1 in A, 2 in B"),
    "no net": (run(FOUR, net=""), run(net=""), "GPUs"),
    "too little": (run(FOUR), run(batch=8), "GPUs"),
    "BatchNorm": (run(FOUR, net=NORMED), run(batch=16, net=NORMED), "batch_size is 4 in A, 16"),
    "larger batch": (run(FOUR), run(batch=16), None),
    "iter_size": (run(FOUR, net=NORMED), run(iter_size=4, net=NORMED), None),
    "both": (run(FOUR), run(batch=8, iter_size=2), None),
    "unknown": (run(FOUR), run("A script"), None),
    # NVCaffe logs one GPU's share of the prototxt's 16.
    "NVCaffe": (run(NVIDIA), run(batch=16), None),
    "NVCaffe, no net": (run(NVIDIA, net=""), run(net=""), None),
}


@pytest.mark.parametrize("case", BATCHES)
def test_the_effective_batch_decides(diff, case):
    a, b, cause = BATCHES[case]
    result = diff(a + CURVE, b + training(2))
    if cause:
        assert cause in result.cause
    else:
        assert result.consistent
        assert any("batch" in note for note in result.notes)


def test_the_loss_of_one_gpu_in_four_may_scatter_more(diff):
    noisy, calm = training(1, 5, noise=0.12), training(2, 5, noise=0.03)
    assert diff(run() + noisy, run() + calm).different
    assert diff(run(FOUR) + noisy, run(batch=16) + calm).consistent


def test_prototxts_have_an_effective_batch_too(saved):
    def inline(batch, iter_size):
        net = NET.replace("batch_size: 4", f"batch_size: {batch}")
        return saved(f"{solver(iter_size=iter_size)} net_param {{ {net} }}")

    assert compare_prototxts(inline(4, 2), inline(8, 1)).consistent
    assert not compare_prototxts(inline(4, 2), inline(16, 1)).consistent


def table(header="step,loss", cells=lambda at: ""):
    rows = (f"{at},{3 - at / 400}{cells(at)}\n" for at in range(0, 1001, 20))
    return header + "\n" + "".join(rows)


def rates(rate, header="step,loss,lr"):
    return table(header, lambda at: f",{rate(at):g}")


@pytest.mark.parametrize(
    ("a", "b", "note"),
    [
        (rates(lambda at: 0.1), table(), "no rate is compared, since B gives none"),
        (rates(lambda at: 0.1, "step,loss,eta"), table(), "have a band: train eta"),
        (table("step,loss,loss_a,loss_b", lambda at: ",1,2"), table(), "loss_a, train loss_b"),
        (rates(lambda at: 0.9, "step,loss,acc"), table(), "val_acc=acc): train acc"),
        (
            rates(lambda at: 0.1),
            table("step,loss,lr", lambda at: ",0.1" if at < 500 else ","),
            "A's rate at 26 iterations from 500 to 1000",
        ),
        (CURVE + a_test(1000, net=1, accuracy=0.5), CURVE, "only A has it: test #1 accuracy"),
        (CURVE, CURVE + display(1020, "nan"), "B has nan or inf: train loss at iteration 1020"),
        (
            CURVE,
            training(1, end=200) + training(1, start=800),
            "only A has values there: train loss at 29 iterations from 220 to 780",
        ),
        (*[a_test(0, accuracy=0.1) + CURVE + a_test(1000, accuracy=0.9)] * 2, "at iteration 0"),
    ],
    ids=[
        "no rate",
        "other",
        "parts",
        "accuracy",
        "rates end",
        "test net",
        "nan",
        "hole",
        "first test",
    ],
)
def test_what_is_not_compared_is_named(diff, a, b, note):
    result = diff(a, b)
    assert result.consistent
    assert note in "\n".join(result.notes)


def test_rates_that_warm_up_are_compared_with_a_tables(diff):
    def schedule(decay):
        return rates(lambda at: min(0.01 + at / 1000, 0.21 - decay * (at - 200) / 8000))

    assert diff(schedule(1), schedule(1)).rates_compared == 51
    assert diff(schedule(1), schedule(2)).findings[0].subject == "rate"


def test_rates_in_the_rows_of_tests_are_compared(diff):
    a, b = (table("step,loss,lr,phase", lambda at, x=x: f",{x},val") for x in (0.1, 0.2))
    assert diff(a, b).cause == "base_lr is 0.1 in A, 0.2 in B"


def test_parse_log_py_may_give_the_rate_of_the_display_before(diff):
    steps = range(0, 400, 20)
    log = "".join(display(at, 3 - at / 400, 1 - at / 1000) for at in steps)
    rows = "".join(f"{at}.0,1,{1 - max(at - 20, 0) / 1000},{3 - at / 400}\n" for at in steps)
    late = f"NumIters,Seconds,LearningRate,loss\n{rows}"
    assert diff(log, late).consistent


@pytest.mark.parametrize("names", [["detection_eval"], ["score_0", "score_1"]])
def test_a_table_of_tests_keeps_its_outputs(read, saved, names):
    tests = {at: dict.fromkeys(names, at / 1000) for at in range(100, 600, 100)}
    rows = [["NumIters", *names], *([at, *outputs.values()] for at, outputs in tests.items())]
    parsed = saved("".join(",".join(map(str, row)) + "\n" for row in rows), "log.test")
    log = read("".join(a_test(at, **outputs) for at, outputs in tests.items()))
    assert [pair.b.name for pair in compare(log, read_log(parsed)).curves] == names


def test_a_forks_rates_are_not_guessed_where_none_is_printed(read):
    log = read(echoes(solver(lr_policy="poly", min_lr=0.001)) + line("Iteration 20, loss = 1"))
    assert log.train.rate.tolist() == [None]
