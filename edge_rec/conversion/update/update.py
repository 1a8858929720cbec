"""Add, rename and withdraw the items of a GGUF file's catalogue, without training."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge_rec.conversion.requantize import contents_of_file, write_as_is
from edge_rec.conversion.update.exposure import choose_exposure
from edge_rec.conversion.update.new_items import item_adder
from edge_rec.conversion.update.options import UpdateOptions
from edge_rec.conversion.write.contents import Contents
from edge_rec.core.errors import UserError
from edge_rec.core.inputs import check_not_an_input, protect
from edge_rec.core.provenance import with_origin
from edge_rec.core.reading import digest, file_digest
from edge_rec.core.writing import new_file
from edge_rec.data.charges import is_charge
from edge_rec.data.dataset import Dataset
from edge_rec.data.prepare import read_all_items
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.lists.lookup import Lookup
from edge_rec.prompts.catalog import Catalog
from edge_rec.runtime.files.bundle import read_bundle
from edge_rec.runtime.files.checksum import check_weights
from edge_rec.runtime.files.gguf_file import read_gguf

log = logging.getLogger(__name__)


def update(
    source: Path, out: Path, options: UpdateOptions, reading: PrepareOptions
) -> dict[str, Any]:
    protect(source, options.items, options.withdraw, options.restore)
    check_not_an_input(out)
    file = read_gguf(source)
    check_weights(file)
    bundle = read_bundle(file)
    bundle = replace(bundle, provenance=with_origin(bundle.provenance, lambda: file_digest(source)))
    before = bundle.prompter.catalog
    texts = read_all_items(options.items, reading, before.ids) if options.items else {}
    renamed = _renamed(before, {item: title for item, (title, _) in texts.items()}, options.items)
    new = {item: text for item, text in texts.items() if item not in before}
    titles = [
        renamed.get(item, title) for item, title in zip(before.ids, before.titles, strict=True)
    ]
    contents = _with_catalog(contents_of_file(file, bundle, as_is=True), titles=titles)
    new_titles, descriptions = ({item: text[part] for item, text in new.items()} for part in (0, 1))
    earlier = {before.ids[number] for number in before.withdrawn}
    withdrawn, unknown = _withdrawn(before, earlier, titles, new_titles, options)
    added = Dataset(str(options.items), {}, new_titles, descriptions)
    add = item_adder(contents, file, added, options.embedder)

    with new_file(out) as draft:

        def write(changed: Contents) -> Path:
            write_as_is(file, changed, draft, f"Writing {out.name}")
            return draft

        exposure = options.exposure if new and bundle.prompter.spec.item_format != "title" else 0
        if exposure is None:
            exposure = choose_exposure(file, bundle.prompter, lambda trial: write(add(trial)))
        contents = add(exposure)
        catalog = contents.bundle.prompter.catalog
        numbers = sorted(catalog.numbers(withdrawn))
        contents = _with_catalog(contents, withdrawn=np.array(numbers, np.int64))
        fingerprint = digest([bundle.fingerprint, new, numbers, renamed])
        write(replace(contents, bundle=replace(contents.bundle, fingerprint=fingerprint)))
        file_bytes = draft.stat().st_size
    return {
        "file": str(out),
        "file_bytes": file_bytes,
        "items": len(catalog.ids) - len(withdrawn),
        "added": len(new),
        "already_known": len(texts) - len(new),
        "renamed": len(renamed),
        "restored": len(earlier - withdrawn),
        "withdrawn": len(withdrawn - earlier),
        "unknown": unknown,
        "exposure": exposure if new and bundle.prompter.spec.item_format != "title" else None,
    }


def _with_catalog(contents: Contents, **changes: Any) -> Contents:
    prompter = contents.bundle.prompter
    prompter = replace(prompter, catalog=replace(prompter.catalog, **changes))
    return replace(contents, bundle=replace(contents.bundle, prompter=prompter))


def _renamed(catalog: Catalog, titles: Mapping[str, str], path: Path | None) -> dict[str, str]:
    """Return the new titles of known items. The model goes on using the tokens that it learned."""
    old = dict(zip(catalog.ids, catalog.titles, strict=True))
    renamed = {item: new for item, new in titles.items() if new and old.get(item, new) != new}
    vacated = {old[item] for item in renamed}
    # Edits hardly ever give items each other's titles, but a shift of the ids does.
    if len(moved := [i for i in renamed if renamed[i] in vacated]) > max(2, len(renamed) / 2):
        raise UserError(
            f"{path} gives {len(moved):,} items each other's titles: {moved[0]!r} is "
            f"{renamed[moved[0]]!r} there and {old[moved[0]]!r} in the model. Pass an item file "
            "with the ids that the model was built with."
        )
    return renamed


def _withdrawn(
    catalog: Catalog,
    earlier: set[str],
    titles: list[str],
    new: Mapping[str, str],
    options: UpdateOptions,
) -> tuple[set[str], list[str]]:
    """Return the items that are withdrawn from now on, and the lists' lines that name no item."""
    # A renamed item may be named by its old title or its new one.
    ids, titles = [*catalog.ids, *catalog.ids, *new], [*catalog.titles, *titles, *new.values()]
    lookup = Lookup(replace(catalog, ids=ids, titles=titles))
    gone, unknown = lookup.read_list(options.withdraw) if options.withdraw else ([], [])
    restored, more = lookup.read_list(options.restore) if options.restore else ([], [])
    if both := set(gone).intersection(restored):
        raise UserError(f"Both --withdraw and --restore name {min(both)!r}. Remove it from one.")
    charges = [item for item, title in new.items() if is_charge(title) and item not in restored]
    for item in charges:
        log.warning("%r is a charge, so it is withdrawn. --restore recommends it.", new[item])
    withdrawn = earlier.union(gone, charges).difference(restored)
    if len(withdrawn) == len(catalog.ids) + len(new):
        raise UserError(f"{options.withdraw} withdraws every item, so none could be recommended.")
    return withdrawn, unknown + more
