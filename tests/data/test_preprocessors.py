"""Each preprocessor against scikit-learn's of the same name, over random block boundaries."""

import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import impute, preprocessing

from data.datasets import column, cut
from skate import data
from skate.data import preprocessors as ours
from skate.data.preprocessor import PreprocessorNotFittedException

pytestmark = pytest.mark.usefixtures("shared")


@pytest.fixture(params=range(3))
def rng(request):
    return random.Random(request.param)


@pytest.fixture
def frame(rng):
    return pd.DataFrame(
        {
            "x": [rng.gauss(5, 3) if rng.random() < 0.8 else np.nan for _ in range(40)],
            "n": [rng.randint(-9, 9) for _ in range(40)],
            "same": [0.1] * 40,
            "kind": rng.choices("cab", k=40),
        }
    )


@pytest.fixture
def ds(frame, rng):
    return cut(pa.Table.from_pandas(frame), rng)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("StandardScaler", preprocessing.StandardScaler),
        ("MinMaxScaler", preprocessing.MinMaxScaler),
        ("SimpleImputer", impute.SimpleImputer),
    ],
)
def test_numbers(ds, frame, name, theirs):
    columns = ["x", "n", "same"]
    made = (fitted := getattr(ours, name)(columns)).fit_transform(ds).to_pandas()
    np.testing.assert_allclose(made[columns], theirs().fit_transform(frame[columns]), atol=1e-12)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fitted)).transform_batch(frame), made)


def test_encoders(ds, frame):
    labels = ours.LabelEncoder("kind")
    numbered = labels.fit_transform(ds)
    assert column(numbered, "kind") == list(preprocessing.LabelEncoder().fit_transform(frame["kind"]))
    assert column(labels.inverse_transform(numbered), "kind") == list(frame["kind"])
    assert labels.stats_ == {"unique_values(kind)": {"a": 0, "b": 1, "c": 2}}
    hot = ours.OneHotEncoder(["kind"]).fit(ds)
    expected = preprocessing.OneHotEncoder(sparse_output=False).fit_transform(frame[["kind"]])
    np.testing.assert_array_equal(hot.transform(ds).take_batch(40)["kind"], expected)
    assert hot.transform_batch({"kind": np.array(["unseen"])})["kind"].tolist() == [[0, 0, 0]]


def test_a_chain_fits_each_to_the_output_of_those_before(ds, frame):
    chain = ours.Chain(
        ours.SimpleImputer(["x"], "constant", 0),
        ours.StandardScaler(["x"]),
        ours.OneHotEncoder(["kind"]),
        ours.Concatenator(["x", "kind"], "features", dtype=np.float32),
    )
    batch = chain.fit_transform(ds).take_batch(40)
    assert list(batch) == ["n", "same", "features"]
    assert (batch["features"].shape, batch["features"].dtype) == ((40, 4), np.float32)
    np.testing.assert_allclose(batch["features"][:, 0], preprocessing.scale(frame["x"].fillna(0)), atol=1e-6)


def test_a_users_own_and_a_later_fit():
    class Shift(data.Preprocessor):
        def _fit(self, ds):
            self.stats_ = ds.min("id")

        def _transform_pandas(self, frame):
            return frame - self.stats_

    shift, late = Shift(), data.range(9).filter(expr="id > 6")
    with pytest.raises(PreprocessorNotFittedException, match="fit"):
        shift.transform(late)
    shifted = shift.fit_transform(late)
    shift.fit(data.range(9))
    assert column(shifted) == [0, 1]


def test_misuse_is_explained():
    ds = data.from_items([{"kind": "a"}, {"kind": None}])
    with pytest.raises(ValueError, match=r"has nulls.*SimpleImputer"):
        ours.LabelEncoder("kind").fit(ds)
    assert column(ours.SimpleImputer(["kind"], "most_frequent").fit_transform(ds), "kind") == ["a", "a"]
    with pytest.raises(TypeError, match="Encode it"):
        ours.Concatenator(["kind"]).transform(ds).count()
    with pytest.raises(ValueError, match="without rows"):
        ours.StandardScaler(["id"]).fit(data.range(0))
