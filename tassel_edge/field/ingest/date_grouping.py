"""Grouping observations by capture date. File modification times are never used."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path

from tassel_edge.field.ingest.tasks import Task
from tassel_edge.field.survey import ObservationRef

_DATE_PATTERN = re.compile(r"(?<!\d)(20\d\d)([-_]?)(\d\d)\2(\d\d)(?!\d)")
# Camera clocks are often set to UTC, so the flights of one afternoon can span midnight.
_MIN_GAP_BETWEEN_DATES = timedelta(hours=6)
_MIN_VALID_YEAR = 2006  # an earlier year comes from a clock that was never set


def group_by_date(
    refs: list[ObservationRef], date_overrides: Mapping[Task, date | None]
) -> dict[date | None, list[ObservationRef]]:
    """Return the observations of each date, in date order.

    A date comes from `date_overrides`, else from the capture time, else from the path. Undated
    observations join the others if those have a single date, and form the first group otherwise.
    """
    capture_dates = _assign_capture_dates(refs)
    groups: defaultdict[date | None, list[ObservationRef]] = defaultdict(list)
    for ref in refs:
        survey_date = (
            date_overrides.get(ref.task)
            or capture_dates.get(ref)
            or parse_date_from_path(ref.task.path)
        )
        groups[survey_date].append(ref)
    if len(groups) == 2 and None in groups:
        return {max(filter(None, groups)): refs}
    return dict(sorted(groups.items(), key=lambda group: group[0] or date.min))


def _assign_capture_dates(refs: list[ObservationRef]) -> dict[ObservationRef, date]:
    """Return, for each valid capture time, the date on which its series of captures started."""
    times = {
        ref: datetime.fromisoformat(ref.observation.pose.time)
        for ref in refs
        if ref.observation.pose.time
    }
    dates_by_time: dict[datetime, date] = {}
    previous_time = None
    for time in sorted({time for time in times.values() if time.year >= _MIN_VALID_YEAR}):
        if previous_time and time - previous_time < _MIN_GAP_BETWEEN_DATES:
            dates_by_time[time] = dates_by_time[previous_time]
        else:
            dates_by_time[time] = time.date()
        previous_time = time
    return {ref: dates_by_time[time] for ref, time in times.items() if time in dates_by_time}


def parse_date_from_path(path: Path) -> date | None:
    """Return the date in the file name, or else in the names of its two parent directories."""
    for name in reversed(path.parts[-3:]):
        if match := _DATE_PATTERN.search(name):
            with suppress(ValueError):
                return date(int(match[1]), int(match[3]), int(match[4]))
    return None
