"""Model endpoints: classes and functions as replicated deployments, behind HTTP and handles."""

from skate.serve import config, context, exceptions, handle, schema
from skate.serve._api import delete, get_app_handle, get_deployment_handle, get_url, run, shutdown, start, status
from skate.serve._batch import batch
from skate.serve._deployment import Application, Deployment, deployment, ingress
from skate.serve._multiplex import multiplexed
from skate.serve._refused import PredictorDeployment  # noqa: F401
from skate.serve.config import HTTPOptions
from skate.serve.context import get_multiplexed_model_id, get_replica_context, get_request_id

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "batch",
    "config",
    "context",
    "delete",
    "deployment",
    "exceptions",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "get_request_id",
    "get_url",
    "handle",
    "ingress",
    "multiplexed",
    "run",
    "schema",
    "shutdown",
    "start",
    "status",
]
