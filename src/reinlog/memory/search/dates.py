"""The days that a question is about, in English, Vietnamese or Chinese."""

import calendar
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, timedelta

from reinlog.text import plain

Span = tuple[int, int]  # the first and last day, as ordinals

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_NAME = (
    r"(?P<m>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_DAY, _YEAR = r"(?P<d>\d\d?)(?:st|nd|rd|th)?\b", r"(?P<y>(?:19|20)\d\d)(?!\d)"
_HAN = "[0-9一二三四五六七八九十]{1,3}"
_VIETNAMESE_MONTHS = {"gieng": 1, "mot": 1, "hai": 2, "ba": 3, "tu": 4, "bon": 4, "nam": 5, "sau": 6, "bay": 7}
_VIETNAMESE_MONTHS |= {"tam": 8, "chin": 9, "muoi mot": 11, "muoi hai": 12, "chap": 12, "muoi": 10}
_SPELLED = "|".join(name for name in _VIETNAMESE_MONTHS if name != "sau")  # "tháng sau" is next month
# The most exact first. What one has matched is not offered to the next.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"(?<!\d){_YEAR}[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)(?!\d)",
        rf"(?<![\d/])(?P<d>\d\d?)[-/.](?P<either>\d\d?)[-/.]{_YEAR}",
        r"\b(?:ngay|hom) (?P<d>\d\d?)[-/](?P<m>\d\d?)\b",
        rf"(?:\b(?P<d>\d\d?) )?\bthang (?P<m>\d\d?|{_SPELLED})\b(?:(?:,? nam |[/, -] ?){_YEAR})?",
        rf"(?:{_YEAR} ?年 ?)?(?P<m>{_HAN}) ?月(?: ?(?P<d>{_HAN}) ?[日号號])?",
        rf"\b{_DAY} (?:of )?{_NAME}(?:,? ?{_YEAR})?",
        rf"\b{_NAME} (?:the )?{_DAY}(?:,? ?{_YEAR})?",
        rf"\b{_NAME},? (?:of )?{_YEAR}",
        rf"\b(?:in|of|during|since|last|this|early|late|mid|until|before|after|and)[ -]{_NAME}",
        rf"(?<![\d/])(?P<m>\d\d?)/{_YEAR}",
        rf"(?<![\d#-]){_YEAR}",
    )
]
_MAY_HOLD_A_DATE = re.compile(rf"\d|月|thang|\b{_NAME}")
_RELATIVE = re.compile(
    r"(?P<day2>day before yesterday|\bhom kia\b|前天)|(?P<day1>yesterday|last night|\b(?:hom|toi|dem) qua\b|昨[天晚])"
    r"|(?P<day0>\btoday|this morning|\b(?:hom|sang) nay\b|今天)"
    r"|(?P<week1>last week|\btuan (?:truoc|roi|vua roi)\b|上个?(?:周|星期))"
    r"|(?P<week0>this week|\btuan nay\b|[这本]个?(?:周|星期))"
    r"|(?P<month1>last month|\bthang (?:truoc|roi|vua roi)\b|上个?月)|(?P<month0>this month|\bthang nay\b|这个月|本月)"
    r"|(?P<year1>last year|\bnam (?:ngoai|truoc)\b|去年)|(?P<year0>this year|\bnam nay\b|今年)"
)


def spans_in(question: str, years: Sequence[int], today: date) -> list[Span]:
    """A date without a year stands for that date in each of `years`."""
    text = plain(question.casefold().replace("tháng sáu", "tháng 6"))
    spans = [_relative(str(found.lastgroup), today) for found in _RELATIVE.finditer(text)]
    for pattern in _PATTERNS if _MAY_HOLD_A_DATE.search(text) else ():
        for found in pattern.finditer(text):
            spans += _absolute(found.groupdict(), years)
        text = pattern.sub(" ", text)
    return spans


def _absolute(parts: dict[str, str | None], years: Sequence[int]) -> Iterator[Span]:
    day, month, either, year = (_number(parts.get(name)) for name in ("d", "m", "either", "y"))
    # 3/4/2026 is April in Vietnam and March in America.
    for d, m in [(day, either), (either, day)] if either else [(day, month)]:
        for y in [year] if year else years:
            with suppress(ValueError):
                last = date(y, m or 12, d or calendar.monthrange(y, m or 12)[1])
                yield date(y, m or 1, d or 1).toordinal(), last.toordinal()


def _number(text: str | None) -> int:
    if not text or text.isdecimal():
        return int(text or 0)
    if text.isascii():
        return _VIETNAMESE_MONTHS.get(text) or _MONTHS.index(text[:3]) + 1
    tens, ten, ones = text.rpartition("十")
    return 10 * bool(ten) * ("一二三".find(tens) + 1) + ("一二三四五六七八九".find(ones) + 1) * bool(ones)


def _relative(name: str, today: date) -> Span:
    unit, back = name[:-1], int(name[-1])
    if unit == "day":
        return today.toordinal() - back, today.toordinal() - back
    start = {
        "week": today - timedelta(today.weekday()),
        "month": today.replace(day=1),
        "year": today.replace(month=1, day=1),
    }[unit]
    return _relative(f"{unit}0", start - timedelta(1)) if back else (start.toordinal(), today.toordinal())
