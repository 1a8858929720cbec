"""What a file says of how it was made."""

from dataclasses import replace

import pytest

from edge_rec.conversion.options import ConvertOptions
from edge_rec.runtime.files.bundle import read_bundle
from edge_rec.runtime.files.gguf_file import read_gguf
from tests.support.models import CODES, TITLES, to_gguf

GPTQ = ConvertOptions(quant="q4_0", rounding="gptq", table_quant="q4_0", calibration=16)


def test_the_rounding_is_that_of_the_weights_in_the_file(cli, dense, dataset, data, tmp_path):
    source = to_gguf(dense, dataset, tmp_path / "gptq.gguf", prompt=CODES, options=GPTQ)
    for quant, expected in {"same": ("gptq", "q4_0"), "q8_0": ("nearest", None)}.items():
        flags = ("--data", data, "--quant", quant, "--out", tmp_path / "m.gguf", "--json")
        assert cli("convert", source, *flags).json["rounding"] == expected[0]
        provenance = read_bundle(read_gguf(tmp_path / "m.gguf")).provenance
        assert (provenance["rounding"], provenance.get("table_quant")) == expected


@pytest.mark.parametrize(("prompt", "options"), [(CODES, GPTQ), (TITLES, None)])
def test_calibration_or_counts_that_held_the_targets_are_refused(
    cli, dense, dataset, data, tmp_path, prompt, options
):
    later = replace(dataset, sequences={u: (*s, "1", "2") for u, s in dataset.sequences.items()})
    path = to_gguf(dense, later, tmp_path / "m.gguf", prompt=prompt, options=options)
    assert cli("eval", path, "--data", data, "--out", tmp_path / "run").refused("test targets")


def test_eval_of_a_checkpoint_gives_the_line_that_converts_it(cli, dense, data, tmp_path):
    for model in ("owner/model", dense):
        flags = ("--data", data, "--out", tmp_path / "run")
        assert cli("eval", model, *flags).refused("convert it first: edge-rec convert")
