"""The file to ship answers as its row was measured."""

import shutil
from dataclasses import replace
from pathlib import Path

from edge_rec.evaluation.options import EvalProtocol
from edge_rec.report.records import Row
from edge_rec.runtime.engines import engine_for
from edge_rec.runtime.files.bundle import read_bundle
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ServingOptions


def copy_as_measured(source: Path, row: Row, out: Path) -> None:
    """Copy a row's file. If the row had other settings than the file records, the copy has those.

    That is so after `run PACK` with flags, for a row on the `llama` engine, and for an old file.
    """
    bundle = read_bundle(file := read_gguf(source))
    own = ServingOptions(**bundle.answering_with({}).settings)
    asked = {**EvalProtocol.of_run(row["protocol"]).to_record, "engine": row["engine"]}
    measured = bundle.answering_with(asked).settings
    if measured == own.settings | {"engine": engine_for(file, own)}:
        shutil.copyfile(source, out)
        return
    from edge_rec.conversion.requantize import rewrite  # It is slow to import.

    rewrite(file, replace(bundle, answering=measured), out)
