"""Write the seeded synthetic tables of docs/studies.md to the working directory."""

import csv
import math
import random
from pathlib import Path

BASE_FREQUENCY = 0.1
REGION_RELATIVITIES = {"city": 1.5, "rural": 0.7, "town": 1.0}
CONTRACT_LOG_ODDS = {"annual": -1.2, "monthly": 0.0}


def generate_policy(rng: random.Random) -> dict[str, object]:
    """Draw a motor insurance policy from `rng`, with Poisson `claims` over its `years` of exposure."""
    region = rng.choice(list(REGION_RELATIVITIES))
    age, power, years = rng.randint(18, 80), rng.randint(40, 200), round(rng.uniform(0.1, 1), 2)
    age_relativity = 1 + 2 * math.exp(-(age - 18) / 6)
    frequency = (
        BASE_FREQUENCY * REGION_RELATIVITIES[region] * age_relativity * math.exp(0.004 * (power - 100))
    )
    claim_count, claim_time = 0, rng.expovariate(frequency)
    while claim_time < years:
        claim_count, claim_time = claim_count + 1, claim_time + rng.expovariate(frequency)
    return {"region": region, "age": age, "power": power, "years": years, "claims": claim_count}


def generate_customer(rng: random.Random) -> dict[str, object]:
    """Draw a subscriber from `rng`. The log odds of churn are linear in the other columns."""
    contract = rng.choice(list(CONTRACT_LOG_ODDS))
    tenure_months, complaint_count = rng.randint(1, 60), int(rng.expovariate(0.8))
    log_odds = -1 + CONTRACT_LOG_ODDS[contract] - 0.04 * tenure_months + 0.5 * complaint_count
    churn_label = "yes" if rng.random() < 1 / (1 + math.exp(-log_odds)) else "no"
    return {
        "contract": contract,
        "tenure": tenure_months,
        "complaints": complaint_count,
        "churned": churn_label,
    }


def write_table(path: str, rows: list[dict[str, object]]) -> None:
    """Write `rows` to the CSV file at `path`."""
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    seeded_rng = random.Random(0)
    write_table("policies.csv", [generate_policy(seeded_rng) for _ in range(20_000)])
    write_table("customers.csv", [generate_customer(seeded_rng) for _ in range(5_000)])
    write_table("new_customers.csv", [generate_customer(seeded_rng) for _ in range(5_000)])
