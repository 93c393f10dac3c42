"""The plain NumPy parts of forecast_fleet.py. Nothing in here knows about Skate."""
