"""What memory finds first."""

import json
from datetime import date, datetime, timedelta
from statistics import mean

import pytest
from helpers import ROOT, SHARED, found, needs_shared

from reinlog.memory.search.dates import spans_in


@pytest.mark.parametrize(
    ("query", "texts"),
    [
        ("duong dien bien phu", ["Nhà ở đường Điện Biên Phủ", "Nhà ở phố Huế"]),
        ("đường Điện Biên Phủ", ["nha o duong dien bien phu", "nha o pho hue"]),
        ("bán", ["cần bán gấp", "cần bàn gấp", "cần bạn gấp", "cần ban gấp"]),
        ("ban", ["trưởng ban mới", "trưởng bàn mới", "trưởng bạn mới"]),
        ("hoà bình", ["tỉnh Hòa Bình", "tỉnh hoa bình"]),
        ("the tin dung", ["trả bằng thẻ tín dụng", "tin này dùng được"]),
        ("退货政策", ["我们的退货政策是十四天", "货到付款的政府对策"]),
        ("ＡＯ－０１", ["mã AO-01", "mã AO-02"]),
        ("What did she buy?", ["I bought shoes", "What did she do? She did what she did"]),
        ("returning policies", ["The return policy", "The returns desk"]),
    ],
)
async def test_the_first_text_is_found_first(query, texts, make_memory):
    memory = make_memory()
    ids = await memory.add_many([{"text": text} for text in texts])
    assert await found(memory, query, 1) == ids[:1]


@pytest.mark.parametrize(
    ("question", "first", "last"),
    [
        *[
            (text, "2026-05-08", "2026-05-08")
            for text in (
                "on May 8, 2026",
                "8th of May",
                "2026-05-08",
                "ngày 8 tháng 5 năm 2026",
                "ngay 8/5",
                "2026年5月8日",
                "五月八号",
            )
        ],
        *[
            (text, "2026-12-01", "2026-12-31")
            for text in (
                "in December",
                "Dec 2026",
                "tháng mười hai",
                "thang 12/2026",
                "十二月",
                "last month",
                "tháng trước",
                "上个月",
            )
        ],
        *[(text, "2027-01-03", "2027-01-03") for text in ("yesterday", "hôm qua", "hom qua", "昨天")],
        *[(text, "2026-12-28", "2027-01-03") for text in ("last week", "tuần trước", "上周")],
        ("25/12/2026", "2026-12-25", "2026-12-25"),
        ("tháng sáu", "2026-06-01", "2026-06-30"),
        ("năm 2025", "2025-01-01", "2025-12-31"),
    ],
)
def test_a_date_is_read_in_three_languages(question, first, last):
    assert spans_in(question, range(2026, 2027), date(2027, 1, 4)) == [
        tuple(date.fromisoformat(day).toordinal() for day in (first, last))
    ]


@pytest.mark.parametrize("question", ["May I order?", "đơn DH-2026", "tháng sau", "31/31/2026x", "99月", "12020 đồng"])
def test_what_only_looks_like_a_date_is_none(question):
    assert spans_in(question, range(2026, 2027), date(2027, 1, 4)) == []


async def test_a_turn_is_found_by_its_question_its_speaker_and_its_day(make_memory):
    memory = make_memory()
    for session, (speaker, answer, days_ago) in enumerate(
        [("Lan", "12 Lê Lợi", 1), ("Minh", "7 Hàng Bạc", 60), ("Lan", "3 Trần Phú", 90)]
    ):
        common = {"session": session, "time": datetime.now() - timedelta(days_ago)}
        await memory.add_many(
            [
                {"text": "Địa chỉ nhận hàng là gì ạ?", "speaker": "shop", **common},
                {"id": answer, "text": answer, "speaker": speaker, **common},
            ]
        )
    for question, expected in [
        ("địa chỉ nhận hàng của Minh", "7 Hàng Bạc"),
        ("địa chỉ nhận hàng của mình hôm qua", "12 Lê Lợi"),
    ]:
        assert await found(memory, question, 1, where={"speaker": {"$ne": "shop"}}) == [expected]


async def test_the_local_model_finds_by_meaning_across_languages(make_memory, local_embedder):
    memory = make_memory(embedder="auto")
    await memory.add_files(ROOT / "examples/orders/knowledge")
    for question, words in [
        ("When do I get my money back?", "Hoàn tiền"),
        ("可以用信用卡付款吗", "thẻ tín dụng"),
        ("cua hang mo cua may gio", "9 giờ tối"),
    ]:
        assert words in (await memory.search(question, only_relevant=True))[0].text
    for chat in ("Tell me a joke", "Con mèo nhà mình bị ốm", "你是机器人吗？"):
        assert await memory.search(chat) and not await memory.search(chat, only_relevant=True)


@needs_shared("data/recall")
@pytest.mark.parametrize(
    ("name", "depth", "floor"), [("locomo", 10, 0.79), ("xquad-vi-nodiacritics", 1, 0.93), ("xquad-zh", 1, 0.93)]
)
async def test_recall_by_words_alone_does_not_fall(name, depth, floor, make_memory):
    corpus, queries = (
        [json.loads(line) for line in (SHARED / f"data/recall/{name}/{part}.jsonl").read_text().splitlines()]
        for part in ("corpus", "queries")
    )
    memories = {group: make_memory(group) for group in {item["group"] for item in corpus}}
    for group, memory in memories.items():
        await memory.add_many([item for item in corpus if item["group"] == group])
    shares = [
        len({*await found(memories[one["group"]], one["text"], depth)} & {*one["relevant"]}) / len(one["relevant"])
        for one in queries
    ]
    assert mean(shares) > floor
