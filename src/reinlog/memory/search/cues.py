"""Signs, in English, Vietnamese and Chinese, of what a turn in a conversation is good for."""

import re

from reinlog.memory.search.words import split
from reinlog.text import plain

ASKS, ENDS_ASKING, TELLS_WHEN, ABOUT_SELF = 1, 2, 4, 8

# Without diacritics, since that is how chats are often typed, and often with no question mark.
_ENDS_ASKING = re.compile(r"([?？]|[吗呢]|\b(khong|ko|gi|nao|dau|chua|nhieu)( (a|vay|the|nhi))?)[\s.。]*$")
_TELLS_WHEN = re.compile(
    r"\b(yesterday|tomorrow|today|tonight|ago|recently|since|years|months|other day|(19|20)\d\d"
    r"|(last|next|this|past) (night|week|weekend|month|year|summer|winter|spring|fall"
    r"|(mon|tues?|wed(nes)?|thur?s?|fri|sat(ur)?|sun)(day)?)"
    r"|hom (qua|nay|kia|truoc)|ngay mai|(tuan|thang|nam) (truoc|roi|sau|toi|nay|ngoai)|cach day|cuoi tuan)\b"
    r"|[昨今明前][天晚年]|[上下]个?[周月]|去年|最近|[天周月年]前"
)
_ABOUT_SELF = re.compile(r"\b(i|my|we|our|me|toi|minh|tui)\b|我")
_ASKS_WHEN = re.compile(
    r"^when\b|how long|(what|which) (year|month|day|date)|khi nao|bao gio|(luc|ngay|hom|nam|thang) nao|bao lau"
    r"|什么时候|何时|哪[天年]|多久"
)
_CLAUSE_END = re.compile(r"(?<=[.!?,;])\s+|(?<=[。！？，；\n])")
_MOST_POINTS = 4


def traits_of(text: str) -> int:
    text = plain(text.casefold())
    traits = (ASKS | ENDS_ASKING) * bool(_ENDS_ASKING.search(text[-30:])) | ASKS * ("?" in text or "？" in text)
    return traits | TELLS_WHEN * bool(_TELLS_WHEN.search(text)) | ABOUT_SELF * bool(_ABOUT_SELF.search(text))


def asks_when(question: str) -> bool:
    return bool(_ASKS_WHEN.search(plain(question.casefold())))


def main_points(message: str) -> list[str]:
    """A message may ask for several things, or drown its question in a story. Its questions, then its last clauses."""
    clauses = [clause.strip() for clause in _CLAUSE_END.split(message) if len(split(clause)) >= 4]
    return sorted(clauses, key=lambda clause: traits_of(clause) & ASKS)[-_MOST_POINTS:] if len(clauses) > 1 else []
