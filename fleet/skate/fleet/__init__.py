"""Train, track and serve a forecasting model for each of very many time series."""

from skate.fleet._checks import require

for _package in ("pandas", "pyarrow", "rich"):
    require(_package)

from skate.fleet import models  # noqa: E402
from skate.fleet._candidates import Candidate  # noqa: E402
from skate.fleet._errors import DataError, FleetError, LibraryVersionWarning, UnknownSeriesError  # noqa: E402
from skate.fleet._fit import fit  # noqa: E402
from skate.fleet._fleet import Fleet  # noqa: E402
from skate.fleet._status import Status  # noqa: E402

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
