"""Cron schedules and daily time windows. A `time_zone` of None means the system's time zone."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}
_TIME_PATTERN = r"(\d{1,2})(?:[:.]([0-5]\d))?"
_MINUTES_PER_DAY = 24 * 60


def _to_local_time(time_s: float, time_zone: str | None) -> datetime:
    return datetime.fromtimestamp(time_s, ZoneInfo(time_zone) if time_zone else None)


def compute_next_due_s(cron: str, after_s: float, time_zone: str | None) -> float:
    """Return the first Unix time after `after_s` that matches `cron`. Raises ValueError if `cron` is invalid."""
    try:
        return next(CronSim(_CRON_ALIASES.get(cron, cron), _to_local_time(after_s, time_zone))).timestamp()
    except (CronSimError, StopIteration) as error:
        raise ValueError(
            f"'{cron}' is not a schedule ({str(error).lower() or 'no date matches it'}). "
            'Give minute, hour, day, month and weekday, as in "0 2 * * *"'
        ) from error


@dataclass(frozen=True)
class DailyWindow:
    """A daily time window, which may span midnight."""

    start_min: int
    length_min: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a window such as "22:00-06:00". Raises ValueError if `text` is invalid."""
        if match := re.fullmatch(rf"{_TIME_PATTERN}\s*[-–]\s*{_TIME_PATTERN}", text):
            start_hour, start_minute, end_hour, end_minute = (int(part or 0) for part in match.groups())
            start_min, end_min = 60 * start_hour + start_minute, 60 * end_hour + end_minute
            if start_min != end_min and max(start_min, end_min) <= _MINUTES_PER_DAY:
                return cls(start_min, (end_min - start_min) % _MINUTES_PER_DAY or _MINUTES_PER_DAY)
        raise ValueError(f"'{text}' is not a window of hours such as \"22:00-06:00\"")

    def contains(self, time_s: float, time_zone: str | None) -> bool:
        """Return whether the Unix time `time_s` is inside the window in `time_zone`."""
        local_time = _to_local_time(time_s, time_zone)
        return (
            60 * local_time.hour + local_time.minute - self.start_min
        ) % _MINUTES_PER_DAY < self.length_min
