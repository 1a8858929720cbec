"""A synthetic study whose rows behave like those of a tuned title model.

Each user's target is drawn from the reference's probabilities. A variant adds noise to them.
"""

import numpy as np

from edge_rec.evaluation.metrics import PRIMARY, rank_of
from edge_rec.report.budgets import Budgets
from edge_rec.report.compare import compare
from edge_rec.report.stats.allowance import expected_figures
from tests.support.runs import BASELINE, file_facts, write

USERS, LISTS = 3285, 200
P = 0.055 / np.arange(1, 61)
GAINS = np.array([PRIMARY.of(rank) for rank in range(1, len(P) + 2)])
FILES = {  # The noise, megabytes, p95, type and share kept.
    "dense-q8_0": (0, 117, 310, "q8_0", None),
    "dense-q4_0": (0.14, 62, 180, "q4_0", None),
    "od-llm-0.5-q8_0": (0.8, 59, 220, "q8_0", 0.5),
    "fisher-0.5-q8_0": (0.3, 59, 220, "q8_0", 0.5),
    "fisher-0.5-q4_0": (0.45, 33, 130, "q4_0", 0.5),
}


def draw(rng, users, noise):
    """Return each user's items in a variant's order."""
    return np.argsort(-np.log(P) - noise * rng.standard_normal((users, len(P))), axis=1)


def targets(rng, users):
    """Return each user's target. The last one is in no list."""
    return rng.choice(len(P) + 1, users, p=[*P, 1 - P.sum()])


class Study:
    def __init__(self, folder, dataset, seed=0, baseline_hits=0.09):
        rng, self.folder, self.dataset = np.random.default_rng(seed), folder, dataset
        self.targets = targets(rng, USERS)
        self.lists = {name: draw(rng, USERS, noise)[:, :10] for name, (noise, *_) in FILES.items()}
        for name, rate in (("popularity", 0.03), ("similar", baseline_hits)):
            self.lists[name] = lists = np.tile(np.arange(100, 110), (USERS, 1))
            chance = np.where(self.targets < 10, 0.6, 0.4 * 0.16 / 0.84) * rate / 0.16
            hit = (rng.random(USERS) < chance).nonzero()[0]
            lists[hit, rng.choice(10, len(hit), p=P[:10] / P[:10].sum())] = self.targets[hit]
        self.users = dict.fromkeys(self.lists, LISTS)

    def _run(self, name, users):
        def line(user):
            items, target = [*map(str, self.lists[name][user])], str(self.targets[user])
            return {"items": items if user < LISTS else None, "rank": rank_of(target, items)}

        facts = file_facts(name, *FILES[name][1:]) if name in FILES else BASELINE | {"model": name}
        folder = self.folder / str(users) / name
        if not folder.exists():
            write(folder, self.dataset, self.targets[:users], facts, line)
        return folder

    def _expected(self, name):
        kept, whole = (P[self.lists[n][:LISTS]] @ GAINS[:10] for n in (name, "dense-q8_0"))
        ratio, reach = kept.mean() / whole.mean(), 2 * kept.std() / whole.mean() / LISTS**0.5
        return expected_figures(ratio, [ratio - reach, ratio + reach], LISTS, has_term=True)

    def compared(self, budgets=Budgets(), expected=True):
        folders = [self._run(name, users) for name, users in self.users.items()]
        rows = compare(folders, Budgets()).as_json()["runs"]
        for row in rows[1 : len(FILES)] if expected else ():
            row |= self._expected(row["name"])
        return compare(folders, budgets, earlier=rows)

    def decided(self, budgets=Budgets(), expected=True):
        while more := (comparison := self.compared(budgets, expected)).users_to_decide(USERS):
            self.users |= more
        return comparison
