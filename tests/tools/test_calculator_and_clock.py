import time
from datetime import datetime

import pytest

from crewrt.tools import (
    ToolError,
    add,
    calculate,
    divide,
    format_date,
    get_current_time,
    get_timestamp,
    multiply,
    subtract,
)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("25 * 48 + 100", 1300),
        (" 1 + 2^3 * 2", 17),
        ("-7 // 2 + 7 % 4", -1),
        ("7%4 + 7 % -3", 1),
        ("max(1, 200, 1000,950) + round(0.125,100) + 17 % (2 + 3)", 1002.125),
        ("2**100", 2**100),
        ("round(sqrt(2) * pi, 2)", 4.44),
        ("max(factorial(5), 2 ** -1)", 120),
    ],
)
def test_arithmetic(expression, value):
    assert calculate(expression) == value


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        "9^9^9",
        "pow(9, 9**9)",
        "(-9)**9**9",
        "(9**999)**999",
        "9**999 * 9**999",
        "2**10**400",
        "1e999",
        "factorial(10**9)",
        "factorial(999)",
        "round(1, -10**9)",
        "exp(9999)",
        "1e308 * 10",
    ],
)
def test_huge_results_are_refused(expression):
    with pytest.raises(ToolError, match="too large"):
        calculate(expression)


@pytest.mark.parametrize(
    "expression",
    ["", "2 +", "1/0", "sqrt(-1)", "(-8)**0.5", "1 << 9**9", "'a' * 9", "[1] * 9", "pi.real", "print(1)", "1+" * 999],
)
def test_anything_else_is_refused(expression):
    with pytest.raises(ToolError):
        calculate(expression)


def test_the_four_operations():
    assert [tool.run(a=6, b=4) for tool in (add, subtract, multiply, divide)] == [10, 2, 24, 1.5]
    with pytest.raises(ToolError, match="zero"):
        divide(1, 0)


def test_the_time_now():
    before = int(time.time())
    now, stamp = datetime.fromisoformat(get_current_time("Asia/Kolkata")), get_timestamp("milliseconds")

    assert before <= now.timestamp() <= stamp / 1000 <= time.time()
    assert now.strftime("%z") == "+0530"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"timestamp": 1234567890}, "2009-02-13T23:31:30+00:00"),
        ({"timestamp": 20240115, "format": "date"}, "2024-01-15"),
        ({"timestamp": "2024.0"}, "1970-01-01T00:33:44+00:00"),
        ({"timestamp": "20240115", "format": "date"}, "2024-01-15"),
        ({"timestamp": "1234567890000", "unit": "milliseconds", "format": "date"}, "2009-02-13"),
        ({"timestamp": "2024-07-01T12:00Z", "timezone": "America/New_York", "format": "%H:%M %Z"}, "08:00 EDT"),
        ({"timestamp": "2024-01-01 12:00", "timezone": "Europe/Oslo"}, "2024-01-01T12:00:00+01:00"),
    ],
)
def test_formatting(arguments, text):
    assert format_date.run(**arguments) == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"timestamp": 1234567890000}, "unit"),
        ({"timestamp": 2024}, "looks like a date"),
        ({"timestamp": "202401151030"}, "looks like a date"),
        ({"timestamp": "soon"}, "ISO 8601"),
        ({"timestamp": 0, "timezone": "Europe"}, "no time zone"),
        ({"timestamp": 0, "timezone": "../a"}, "no time zone"),
        ({"timestamp": 0, "format": "YYYY"}, "no format"),
    ],
)
def test_bad_dates_say_what_to_change(arguments, message):
    with pytest.raises(ToolError, match=message):
        format_date.run(**arguments)


@pytest.mark.parametrize(
    "expression", ["200 * 15% + 10", "80*25%-5", "(10 + 5)% - 3", "15 % + 10", "15% (200)", "15%(200)", "15% 200"]
)
def test_a_percentage_is_not_taken_for_a_remainder(expression):
    with pytest.raises(ToolError, match="percentage"):
        calculate(expression)


@pytest.mark.parametrize("expression", ["max(1,200, 950)", "1,200 + 950", "round(1,200.5)"])
def test_a_thousands_separator_is_not_taken_for_a_comma_between_numbers(expression):
    with pytest.raises(ToolError, match="Write one number as 1200, or two with a space: 1, 200"):
        calculate(expression)
