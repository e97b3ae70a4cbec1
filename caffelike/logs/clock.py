"""Elapsed time from glog's stamps, which seldom have a year and never a time zone."""

from calendar import isleap
from datetime import datetime, timedelta

_HOUR = timedelta(hours=1)
# Threads write slightly out of order.
_JITTER = timedelta(minutes=2)
_LEAP_YEAR, _COMMON_YEAR = 2016, 2014


class Clock:
    def __init__(self) -> None:
        self.year = _COMMON_YEAR
        self._last: datetime | None = None
        self._seconds = 0.0

    def advance_to(self, stamp: bytes) -> float:
        """The seconds from the first stamp to this one, which is like `I0229 23:59`."""
        day, _, time = stamp[1:].partition(b" ")
        month_and_day = int(day[-4:-2]), int(day[-2:])
        last = self._last
        try:
            if len(day) == 8:
                self.year = int(day[:4])
            elif last and last.month - month_and_day[0] > 6:
                self.year += 1
            elif last and (last.month, last.day, *month_and_day) == (1, 1, 12, 31):
                self.year -= 1
            if month_and_day == (2, 29) and not isleap(self.year):
                self.year = _LEAP_YEAR
                last = last and last.replace(year=_LEAP_YEAR)
            self._last = datetime(self.year, *month_and_day, int(time[:2]), int(time[3:]))
        except (ValueError, OverflowError):  # A damaged stamp takes the time of the one before.
            return self._seconds
        step = self._last - (last or self._last)
        if step < -_JITTER:  # Summer time ended, or the clock was set.
            step = max(step + _HOUR, timedelta())
        self._seconds += step.total_seconds()
        return self._seconds
