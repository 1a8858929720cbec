"""The file to ship answers as its row was measured."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import cast

from edge_rec.evaluation.options import EvalProtocol
from edge_rec.report.records import Row
from edge_rec.runtime.engines import engine_for
from edge_rec.runtime.files.bundle import read_bundle
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ServingOptions


def copy_as_measured(source: Path, row: Row, out: Path) -> None:
    """Copy a row's file. If the row had other settings than the file records, the copy has those.

    That is so after `run PACK` with flags, on the `llama` engine, under a protocol with a length
    of history, and for an old file.
    """
    bundle = read_bundle(file := read_gguf(source))
    own = ServingOptions(**bundle.answering_with({}).settings)
    asked = {**EvalProtocol.of_run(row["protocol"]).to_record, "engine": row["engine"]}
    measured = bundle.answering_with(asked).settings
    spec = replace(bundle.prompter.spec, history=cast(int, row["prompt"]["history"]))
    recorded = own.settings | {"engine": engine_for(file, own)}
    if spec == bundle.prompter.spec and measured == recorded:
        shutil.copyfile(source, out)
        return
    # It is slow to import.
    from edge_rec.conversion.requantize import contents_of_file, write_as_is

    bundle = replace(bundle, prompter=replace(bundle.prompter, spec=spec), answering=measured)
    contents = contents_of_file(file, bundle, as_is=True)
    write_as_is(file, contents, out, "Recording the row's settings")
