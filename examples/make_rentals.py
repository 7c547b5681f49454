"""Write rentals.csv, the seeded synthetic table that the README and /docs use."""

from pathlib import Path

from app.datasets.example_data import generate_rentals_csv

if __name__ == "__main__":
    Path(__file__).with_name("rentals.csv").write_text(generate_rentals_csv())
