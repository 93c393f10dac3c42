"""What can be imported from Serve, and fails when it is used."""

from typing import Any, NoReturn


class PredictorDeployment:
    @staticmethod
    def bind(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "Skate does not support PredictorDeployment, which Ray has removed too. "
            "Load the checkpoint in a deployment of your own."
        )

    options = deploy = bind
