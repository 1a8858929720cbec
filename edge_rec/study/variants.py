"""A recipe of variants, as under convert/. A list in place of a value is a sweep."""

from dataclasses import dataclass
from itertools import product
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from edge_rec.compress.options import CompressOptions, Method
from edge_rec.convert.options import ConvertOptions, Quant, Rounding, applies
from edge_rec.core.settings import Settings

T = TypeVar("T")
Sweep = Annotated[
    list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)
]
Share = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class Variant:
    compression: CompressOptions | None
    conversion: ConvertOptions

    @property
    def checkpoint_name(self) -> str:
        if (asked := self.compression) is None:
            return "dense"
        marks = {"c": "calibration", "r": "rank_multiple", "t": "keep_tables", "m": "minutes"}
        unusual = (
            f"-{mark}{getattr(asked, key):g}"
            for mark, key in marks.items()
            if getattr(asked, key) != getattr(CompressOptions, key)
        )
        return f"{asked.method}-{asked.keep:g}{''.join(unusual)}"

    @property
    def name(self) -> str:
        asked = self.conversion
        parts = [self.checkpoint_name, asked.quant]
        if asked.rounding != "nearest":
            parts.append(asked.rounding)
        if asked.calibration != (self.compression or ConvertOptions).calibration and len(parts) > 2:
            parts.append(f"c{asked.calibration}")
        return "-".join(parts + ["trimmed"] * asked.trim_vocab + ["merged"] * asked.merge)


class VariantTable(Settings):
    """One `[[variant]]`: a row for each combination of its lists."""

    method: Sweep[Literal["dense"] | Method] = Field(default=["dense"])
    keep: Sweep[Share] = Field(default=[CompressOptions.keep])
    calibration: Sweep[Annotated[int, Field(ge=1)]] = Field(default=[CompressOptions.calibration])
    quant: Sweep[Quant] = Field(default=["f16"])
    rounding: Sweep[Rounding] = Field(default=["nearest"])
    trim_vocab: Sweep[bool] = Field(default=[False])
    rank_multiple: int = Field(default=CompressOptions.rank_multiple, ge=1)
    minutes: float | None = Field(default=None, gt=0)
    keep_tables: Share | None = None
    merge: bool = False

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> Self:
        of_dense = {"method", "quant", "rounding", "trim_vocab"}
        of_dense |= {"calibration"} if self.rounding != ["nearest"] else set()
        if self.method == ["dense"] and (stray := self.model_fields_set - of_dense):
            raise ValueError(f"{min(stray)} has no effect without a method, such as 'od-llm'")
        if self.minutes and not {"distill", "narrow"}.intersection(self.method):
            raise ValueError("minutes has no effect without the method 'distill' or 'narrow'")
        if self.keep_tables and {"dense", "narrow"}.issuperset(self.method):
            raise ValueError("keep_tables needs a method that makes factors")
        for rounding in self.rounding:
            if not any(applies(rounding, quant) for quant in self.quant):
                raise ValueError(f"the rounding {rounding!r} applies to none of these quants")
        return self

    def variants(self, seed: int) -> list[Variant]:
        """A setting that has no effect on a combination is left at its default there."""
        found = []
        for method, keep, samples, quant, rounding, trim in product(
            self.method, self.keep, self.calibration, self.quant, self.rounding, self.trim_vocab
        ):
            compression = None
            if method != "dense":
                uses_samples = method != "svd" or self.keep_tables
                compression = CompressOptions(
                    method,
                    keep,
                    samples if uses_samples else CompressOptions.calibration,
                    self.rank_multiple,
                    seed,
                    self.minutes if method in ("distill", "narrow") else None,
                    None if method == "narrow" else self.keep_tables,
                )
            merge = self.merge and method not in ("dense", "narrow")
            conversion = ConvertOptions(quant, trim_vocab=trim, merge=merge)
            if rounding != "nearest" and applies(rounding, quant):
                conversion = ConvertOptions(quant, rounding, samples, seed, trim, merge)
            found.append(Variant(compression, conversion))
        return found


class VariantRecipe(Settings):
    variant: list[VariantTable] = Field(min_length=1)

    def variants(self, seed: int) -> list[Variant]:
        return list(dict.fromkeys(v for table in self.variant for v in table.variants(seed)))


USUAL_VARIANTS = VariantRecipe(
    variant=[
        VariantTable(quant=["f16", "q8_0", "q4_0"]),
        VariantTable(method=["od-llm"], quant=["f16", "q4_0"]),
    ]
)
