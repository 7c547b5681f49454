"""Synthetic bike rental dataset for the examples in /docs: one row every 5 hours for 75 days."""

import math
import random
from datetime import datetime, timedelta

_ROW_COUNT = 360
_WEATHER_EFFECT = {"clear": 0, "cloudy": -25, "rain": -70}


def generate_rentals_csv() -> str:
    """Generate the example dataset as CSV text. The output is deterministic."""
    rng = random.Random(0)
    lines = ["datetime,workday,weather,temp,humidity,wind,count"]
    for row_index in range(_ROW_COUNT):
        timestamp = datetime(2024, 4, 1) + timedelta(hours=5 * row_index)
        daylight = -math.cos(2 * math.pi * (timestamp.hour - 3) / 24)
        is_workday = timestamp.weekday() < 5
        (weather,) = rng.choices(list(_WEATHER_EFFECT), weights=[55, 30, 15])
        temperature = 10 + 12 * row_index / _ROW_COUNT + 4 * daylight + rng.gauss(0, 3)
        # Humidity has a true coefficient of zero, so a lasso fit can eliminate it.
        humidity = min(58 + 22 * (weather == "rain") + rng.gauss(0, 10), 100)
        wind = rng.uniform(0, 30)
        mean_rental_count = (
            120 + 6 * temperature + 30 * daylight + 20 * is_workday - 1.2 * wind + _WEATHER_EFFECT[weather]
        )
        rental_count = max(round(rng.gauss(mean_rental_count, 14)), 1)
        lines.append(
            f"{timestamp},{str(is_workday).lower()},{weather},{temperature:.1f},{humidity:.0f},{wind:.1f},{rental_count}"
        )
    return "\n".join(lines) + "\n"
