"""Gives OpenOneRec's cases their targets by video id, which its `pid_recall` counts."""

from functools import cache
from pathlib import Path
from typing import Any

from edge_rec.core.errors import UserError
from edge_rec.core.inputs import protect
from edge_rec.core.reading import read_json_object
from edge_rec.data.code_text import tokens_of
from edge_rec.data.dataset import UNREACHABLE

_CODES_A_LEVEL = 8192


def video_map_beside(test: Path) -> Path | None:
    """Return the file that maps codes to ids, from the test file's folder or the one above it."""
    name = "sid2iid.json" if test.name.startswith("product") else "sid2pid.json"
    places = (folder / name for folder in test.absolute().parents[:2])
    return next((place for place in places if place.is_file()), None)


class VideoMap:
    """A code stands for its most popular video. OpenOneRec draws among ties; we take the least."""

    def __init__(self, path: Path) -> None:
        protect(path)
        self._path, self._videos = path, read_json_object(path)
        self._video_of = cache(self._most_popular)

    def targets(self, codes: list[str], ids: list[Any]) -> list[str]:
        """Return a target for each video: its code, if that stands for it, or else no item."""
        code_of = {self._video_of(code): code for code in codes}
        return [code_of.get(str(video), f"{UNREACHABLE}{video}") for video in ids if video]

    def _most_popular(self, code: str) -> str | None:
        key = 0
        for token in tokens_of(code):
            key = key * _CODES_A_LEVEL + int(token[:-1].rpartition("_")[2])
        try:
            videos = self._videos.get(str(key), [])
            ranked = [
                (-v["count_after_downsample"], int(v.get("pid", v.get("iid")))) for v in videos
            ]
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{self._path} is not OpenOneRec's map. Download it again.") from error
        return str(min(ranked)[1]) if ranked else None
