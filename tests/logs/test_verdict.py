import pytest

from caffelike import InputError
from caffelike.logs import Tolerances, compare
from tests.logs.made import a_test, display, line, lines, training


@pytest.fixture
def judge(read):
    def verdict(a, b, *references, **limits):
        return compare(read(a), read(b), list(map(read, references)), Tolerances(**limits))

    return verdict


def displays(losses, every=1):
    return "".join(display(index * every, loss) for index, loss in enumerate(losses))


@pytest.mark.parametrize("every", [1, 7, 20, 50])
def test_another_seed_passes_and_slow_learning_fails_at_any_display(judge, every):
    assert judge(training(1), training(2, every)).consistent
    for label, a, b in ("B", 1, 0.1), ("A", 0.1, 1):
        result = judge(training(1, speed=a), training(2, every, speed=b))
        assert result.cause.startswith(f"{label} learns about")
        assert result.first_iteration < 200


def test_lockstep_says_where_the_runs_part(judge):
    a, b = displays([2.4, 2, 1.5, 1.2, 1], 10), displays([2.4, 2, 1.50001, 1.201, 1.01], 10)
    result = judge(a, b)
    assert (result.consistent, result.first_iteration) == (True, None)
    assert (result.lockstep.last, result.lockstep.parting) == (20, (30, 1.2, 1.201))
    assert judge(a, b, lockstep=0.1).lockstep.parting is None


def test_parting_too_fast_for_rounding_is_a_difference(judge):
    result = judge(displays([2.4, 2.3, 2.1, 2]), displays([2.4, 2.3, 2.2, 2.1]))
    assert (result.first_iteration, "first updates" in result.cause) == (2, True)
    # The loss of guessing is no sign of one seed.
    assert not judge(displays([2.30259, 2.2, 2.1]), displays([2.30259, 2.25, 2.15])).different


def test_rates_must_agree_to_the_printed_digits(judge):
    a = display(0, 2, 0.1) + display(20, 1, 0.0999851)
    assert judge(a, a.replace("0.0999851", "0.099985")).consistent
    result = judge(a, a.replace("0.0999851", "0.0999751"))
    assert (result.first_iteration, result.findings[0].subject) == (20, "rate")


def test_rates_are_compared_between_displays(judge):
    def run(every, cut):
        return "".join(display(at, 1, 1 if at < cut else 0.1) for at in range(0, 100, every))

    assert not judge(run(7, 50), run(20, 50)).different
    assert judge(run(7, 50), run(20, 30)).first_iteration == 40


def test_divergence(judge):
    start = training(1, end=100)
    broken = start + display(120, "-nan") + display(140, "-nan")
    result = judge(training(1), broken)
    assert (result.first_iteration, result.cause[:10]) == (120, "B diverges")
    assert judge(broken, start + display(120, 1) + display(140, "nan")).consistent


def test_a_crash_is_a_difference_but_an_early_end_is_not(judge):
    short = training(1, end=100)
    assert judge(training(1), short).consistent
    result = judge(training(1), short + line("out of memory", level="F"))
    assert (result.first_iteration, result.cause) == (100, "B ends in an error: out of memory")
    assert " ".join(result.notes).count("out of memory") == 1


def test_a_log_cut_anywhere_is_consistent_with_the_whole(judge):
    whole = training(1, end=60) + a_test(80, accuracy=0.875) + display(80, "1.25e-01")
    for end in range(len(whole) - 420, len(whole), 3):
        assert judge(whole, whole[:end]).consistent, whole[:end][-80:]


def test_a_smaller_batch_shows_in_the_scatter(judge):
    result = judge(training(1, 5, noise=0.03), training(2, 5, noise=0.12))
    assert result.cause.startswith("B scatters more")


def test_average_loss_does_not_count(judge):
    noisy = [1 + 0.3 * (-1) ** at for at in range(100)]
    smoothed = "".join(display(at, 1, output=loss) for at, loss in enumerate(noisy))
    assert judge(displays(noisy), smoothed).lockstep.last == 99


def test_a_gap_in_the_tests_alone_is_told_as_that(judge):
    def run(seed, **outputs):
        return training(seed) + "".join(a_test(at, **outputs) for at in (1000, 1100, 1200))

    assert judge(run(1, accuracy=0.9), run(2, top1=0.895)).consistent
    assert "B tests worse" in judge(run(1, accuracy=0.9), run(2, top1=0.6)).cause


def test_references_tighten_the_band(judge):
    a, *references = (training(seed, 5, noise=0.02) for seed in range(7))
    b = training(9, 5, noise=0.02, speed=0.65)
    assert judge(a, b).consistent
    assert not judge(a, b, *references).consistent
    assert judge(a, training(9, 5, noise=0.02), *references).consistent
    repeats = judge(a, b, a, a, a, a)
    assert repeats.consistent
    assert "seed of another reference" in repeats.notes[-1]


def test_a_reference_must_be_like_a(judge):
    with pytest.raises(InputError, match="no reference"):
        judge(training(1), training(2), training(3).replace("lr = 0.01", "lr = 0.02"))


def test_tolerances_move_the_verdict(judge):
    assert judge(training(1), training(2, speed=0.1), pace=20).consistent
    assert not judge(training(1), training(2), level=0, sigmas=0, pace=1).consistent


@pytest.mark.parametrize(
    "other", [training(1, start=500), lines("Solving net")], ids=["later", "empty"]
)
def test_logs_that_share_nothing_get_no_verdict(judge, other):
    with pytest.raises(InputError, match="no loss or test result can be compared"):
        judge(training(1, end=100), other)
