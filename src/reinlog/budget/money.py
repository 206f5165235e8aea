"""Money is counted in whole picodollars, so sums are exact whatever the program's decimal context."""

from decimal import ROUND_CEILING, Context, Decimal

_EXACT = Context(prec=40, rounding=ROUND_CEILING)
_DIGITS = 12

Dollars = float | Decimal


def to_pico(dollars: Dollars) -> int:
    exact = dollars if isinstance(dollars, Decimal) else Decimal(str(dollars))
    return int(exact.scaleb(_DIGITS, _EXACT).to_integral_value(context=_EXACT))


def to_dollars(pico: int) -> Decimal:
    return _EXACT.divide(pico, 10**_DIGITS)


def format_dollars(dollars: Dollars | None) -> str:
    if dollars is None:
        return "cost unknown"
    return f"${dollars:,.2f}" if dollars >= 1 or not dollars else f"${dollars:.4f}"


def to_float(pico: int) -> float:
    """For reports, where nothing is added up any more."""
    return pico / 1e12
