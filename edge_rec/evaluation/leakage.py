"""Whether a model was trained on the targets that it is about to be evaluated on.

`train` records the latest new item of a sample of users, each under a hash of the user's id and
first two items. If a case's history begins in the same way and lacks that item, then the model
learned this user's sequence beyond the history, and so it learned the target.
"""

from collections.abc import Sequence

from edge_rec.core.errors import UserError
from edge_rec.core.provenance import Provenance, having_learned_from, saw_other_sequences
from edge_rec.core.reading import digest
from edge_rec.data.dataset import Dataset, Split
from edge_rec.data.split import held_out, sample_order, training_part

_SAMPLED_USERS = 200
_LEAST_SHARE_IN_COMMON = 0.1
"""In two different logs, fewer users than this begin alike by chance."""


def _key(user: str, items: Sequence[str]) -> str:
    return digest([user, *items[:2]])[:10]


def latest_items(dataset: Dataset) -> list[str]:
    """Return the provenance's `latest_items` for a model that is trained on this dataset."""
    part = {user: items for user, items in training_part(dataset).items() if len(items) > 2}
    sample = sample_order([*part], seed=0)[:_SAMPLED_USERS]
    return [f"{_key(user, part[user])} {[*dict.fromkeys(part[user])][-1]}" for user in sample]


def having_read(provenance: Provenance, dataset: Dataset) -> Provenance:
    """Return the provenance of a model that was calibrated on, or has the counts of, a dataset."""
    read: Provenance = {
        "source": dataset.name,
        "seen_sequences": [dataset.sequences_digest],
        "latest_items": latest_items(dataset),
    }
    return having_learned_from(provenance, read)


def refuse_leaked_targets(
    name: str, provenance: Provenance, dataset: Dataset, split: Split
) -> None:
    if not saw_other_sequences(provenance, dataset.sequences_digest):
        return
    learned: dict[str, set[str]] = {}
    for entry in provenance.get("latest_items", ()):
        key, _, item = entry.partition(" ")
        learned.setdefault(key, set()).add(item)
    in_common = sum(_key(user, items) in learned for user, items in dataset.sequences.items())
    sampled = min(len(learned), len(dataset.sequences), _SAMPLED_USERS)
    if in_common < _LEAST_SHARE_IN_COMMON * sampled:
        return
    for case in held_out(dataset, split):
        # An item that this dataset lacks may have been filtered out of the history.
        later = learned.get(_key(case.user, case.history), set()) & dataset.occurring
        if later.difference(case.history):
            raise UserError(
                f"{name} was trained on {split} targets of {dataset.label}, such as user "
                f"{case.user!r}'s, so its figures would be too high. It learned from the same log "
                "with another --hold-out, or from a later export. Train a model on this dataset, "
                "or evaluate this one on the dataset that it was trained on."
            )
