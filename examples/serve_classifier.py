"""A scikit-learn classifier behind FastAPI, on two replicas.

Run this file for a demonstration. To keep it up, with its OpenAPI page at http://127.0.0.1:8000/docs:

    skate serve run serve_classifier:app --app-dir examples
"""

import json
import urllib.request

from fastapi import FastAPI
from pydantic import BaseModel, Field
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

from skate import serve

api = FastAPI(title="Iris species")


class Flower(BaseModel):
    """In centimetres."""

    sepal_length: float = Field(gt=0)
    sepal_width: float = Field(gt=0)
    petal_length: float = Field(gt=0)
    petal_width: float = Field(gt=0)


class Prediction(BaseModel):
    species: str
    probability: float


@serve.deployment(num_replicas=2)
@serve.ingress(api)
class Classifier:
    def __init__(self, model: LogisticRegression) -> None:
        self.model = model

    @api.post("/predict")
    def predict(self, flower: Flower) -> Prediction:
        (probabilities,) = self.model.predict_proba([list(flower.model_dump().values())])
        return Prediction(species=self.model.classes_[probabilities.argmax()], probability=probabilities.max())


iris = load_iris()
app = Classifier.bind(LogisticRegression(max_iter=1000).fit(iris.data, iris.target_names[iris.target]))

if __name__ == "__main__":
    serve.run(app, port=0)
    for sizes in ([5.1, 3.5, 1.4, 0.2], [6.0, 2.7, 4.2, 1.3], [7.2, 3.0, 6.0, 2.2]):
        body = json.dumps(dict(zip(Flower.model_fields, sizes, strict=True))).encode()
        request = urllib.request.Request(f"{serve.get_url()}/predict", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as reply:
            print("{} is {species}, with probability {probability:.2f}".format(sizes, **json.load(reply)))
    serve.shutdown()
