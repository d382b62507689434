"""The model zoo: training it, its records and cards, and the Hub."""
