"""What the search's two policies choose, among made-up files."""

from edge_rec.conversion.options import ConvertOptions
from edge_rec.report.budgets import Budgets
from edge_rec.study.choose.candidates import Candidate, Work
from edge_rec.study.choose.costs import Costs, Trial
from edge_rec.study.choose.policies import policy_for
from edge_rec.study.variants import Variant


def trial(size, retained=1.0, guesses=(0, 0), p95_ms=1):
    variant = Variant(None, ConvertOptions(calibration=size))
    candidate = Candidate(variant, size, size, Work(1, 1), guesses)
    return Trial(candidate, variant, Costs(size, size, p95_ms), retained, by_overlap=False)


def next_size(budgets, untried, trials):
    candidates = [each.candidate for each in [*untried, *trials]]
    tried = {each.variant.name for each in trials}
    found = policy_for(budgets).next_to_screen(candidates, trials, tried, budgets)
    return found and found.file_bytes


def test_under_a_size_the_search_wants_the_least_loss():
    budgets, tried = Budgets(size=100), trial(90, 0.95, (0.01, 0))
    dominated, other = trial(50, guesses=(0.01, 0.01)), trial(60, 0.97, (0, 0.03), p95_ms=9)
    assert next_size(budgets, [dominated, other], []) == 50
    assert next_size(budgets, [dominated, other], [tried]) == 60
    assert next_size(budgets, [dominated], [tried]) is None
    policy, trials = policy_for(budgets), [tried, other]
    assert policy.to_refine(trials, trials, budgets) == [other, tried]
    assert policy.finalists(trials, trial(999), budgets) == [other]
    assert policy.finalists(trials, trial(999), Budgets(latency=10)) == [other, tried]


def test_under_a_loss_the_search_wants_the_smallest_file():
    budgets, reference = Budgets(loss=0.1), trial(1000)
    good, fair, hopeful, lost = trial(500, 0.999), trial(300, 0.98), trial(200, 0.93), trial(9, 0.1)
    policy, trials = policy_for(budgets), [reference, good, fair, hopeful, lost]
    assert policy.finalists(trials, reference, budgets) == [fair, good]
    assert policy.to_refine(trials[1:], trials, budgets) == [hopeful]
    assert policy.finalists([reference, hopeful, lost], reference, budgets) == [hopeful, reference]
    near, far = trial(480, guesses=(0.03, 0)), trial(100, guesses=(0.09, 0))
    assert next_size(budgets, [near, far], []) == 480
    assert next_size(budgets, [near, far], [good]) == 100
