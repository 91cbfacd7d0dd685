"""JSON in which no number changes on its way. jsonb keeps every digit, and a float keeps 15 to 17."""

import json
import re
import uuid
from decimal import Decimal
from typing import Any

from ._errors import GiveUp


def to_json(value: Any) -> str | None:
    """Write a Decimal as a number. None gives None, for SQL's NULL."""
    if value is None:
        return None
    tag = ""

    def tag_decimal(item: object) -> str:
        nonlocal tag
        if not isinstance(item, Decimal):
            raise TypeError(f"Object of type {type(item).__name__} is not JSON serializable")
        if not item.is_finite():
            raise ValueError(f"JSON has no number {item}")
        tag = tag or uuid.uuid4().hex
        return f"{tag}{item}"

    text = json.dumps(value, allow_nan=False, default=tag_decimal)
    return re.sub(f'"{tag}([^"]+)"', r"\1", text) if tag else text


def _read_fraction(literal: str) -> float | Decimal:
    exact, rounded = Decimal(literal), float(literal)
    return rounded if Decimal(repr(rounded)) == exact else exact


_decoder = json.JSONDecoder(parse_float=_read_fraction)


def decode(what: str, text: str | None) -> Any:
    """Read a number that a float would round as a Decimal. Give up at bad text, which another attempt would get too."""
    try:
        return _decoder.decode(text or "null")
    except (ValueError, RecursionError) as error:  # a number of thousands of digits, or very deep nesting
        raise GiveUp(f"cannot decode {what}: {error}") from error


def encode(complaint: str, value: Any) -> str | None:
    """Give up at a bad value, since running the handler again would only repeat its effects."""
    try:
        return to_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise GiveUp(f"{complaint}: {error}") from error
