"""The tables of a result and of a profile as pandas DataFrames."""

import numpy as np
import pandas as pd

from layoutevo.candidate import Candidate
from layoutevo.report.devices import words_for
from layoutevo.result.profile import Profile
from layoutevo.result.record import Record


def _layouts(result: Record, row: Candidate) -> dict[str, str]:
    return {f"layout {name}": row.layouts.get(name, str(result.arrays[name].layout)) for name in result.tuned}


def timings_frame(result: Record) -> pd.DataFrame:
    has_rewrites = any(one.rewrites for one in result.candidates)
    return pd.DataFrame(
        {
            "label": row.label,
            **_layouts(result, row),
            **({"block": row.block} if any(one.block for one in result.candidates) else {}),
            **({"rewrites": "; ".join(one.words for one in row.rewrites)} if has_rewrites else {}),
            "overhead": row.overhead,
            "fitness": row.fitness,
            "seconds": np.median(row.seconds) if row.seconds else np.nan,
            "timings": len(row.seconds),
            "speedup": row.speedup.value if row.speedup else np.nan,
            "low": row.speedup.low if row.speedup else np.nan,
            "high": row.speedup.high if row.speedup else np.nan,
            "chosen": n == result.chosen,
        }
        for n, row in enumerate(result.candidates)
    )


def ranking_frame(result: Record) -> pd.DataFrame:
    return pd.DataFrame(
        {
            **_layouts(result, row),
            "fidelity": row.fidelity,
            "fitness": row.fitness,
            "error": row.fitness_error,
        }
        for row in result.ranking
    )


def lines_frame(profile: Profile) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "line": row.line,
            "source": profile.source.get(row.line, "").strip(),
            **({"share of time": timed.share(row.line)} if (timed := profile.explanation.diagnosis) else {}),
            "array": row.name,
            "accesses": row.accesses,
            **{f"{level} misses": count for level, count in row.misses.items()},
            **{f"{level} conflicts": count for level, count in row.conflicts.items()},
            "page misses": row.page_misses,
            **{name.replace("_", " "): getattr(row, name) for name in words_for(profile.machine).ratios},
            "used": row.used,
            "stride": row.walks[0].stride if row.walks else None,
        }
        for row in profile.lines
    )
