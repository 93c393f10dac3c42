"""Train, track and serve a forecasting model for each of very many time series."""

# ruff: noqa: E402
from skate._common.packages import check_installed

check_installed("fleet", "pandas", "pyarrow", "rich")

from skate.fleet import models
from skate.fleet._candidates import Candidate
from skate.fleet._errors import DataError, FleetError, LibraryVersionWarning, UnknownSeriesError
from skate.fleet._fit import fit
from skate.fleet._fleet import Fleet
from skate.fleet._status import Status

__all__ = [
    "Candidate",
    "DataError",
    "Fleet",
    "FleetError",
    "LibraryVersionWarning",
    "Status",
    "UnknownSeriesError",
    "fit",
    "models",
]
