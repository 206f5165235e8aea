"""Caps and prices as a user gives them."""

from decimal import Decimal
from typing import Any

from reinlog.budget.money import Dollars, to_pico
from reinlog.budget.prices import OwnPrice
from reinlog.checks import convert_setting
from reinlog.errors import ConfigError


class _Default(float):
    """Tells the default cap from the same number set by the user."""


DEFAULT_CAP = _Default(5)


def read_cap(name: str, dollars: Dollars | None) -> int | None:
    if dollars is None:
        return None
    if isinstance(dollars, bool) or not isinstance(dollars, (int, float, Decimal)) or not 0 <= float(dollars) < 1e15:
        raise ConfigError(f"{name} must be a number of dollars, 0 or more, not {dollars!r}.")
    return to_pico(dollars)


def read_prices(given: object) -> dict[str, OwnPrice]:
    prices = {}
    for model, price in convert_setting("prices", given or {}, dict[str, dict[str, Any]]).items():
        plain = {key: float(value) if isinstance(value, Decimal) else value for key, value in price.items()}
        prices[model] = convert_setting(f"prices[{model!r}]", plain, OwnPrice)
    return prices


def unknown_price(model: str, owner: str = "") -> ConfigError:
    return ConfigError(
        f"The price of {model!r} is not known, so a cap in dollars cannot hold. Give it in dollars "
        f'per million tokens{owner and " to " + owner}: prices={{"{model}": {{"input": 1.0, "output": 5.0}}}}.'
    )
