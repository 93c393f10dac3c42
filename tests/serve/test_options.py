"""Options, starting and stopping, and logs."""

import json
import re
import socket
import subprocess
import sys

import numpy
import pytest

from serve.harness import actor_names, fetch
from skate import serve
from skate.serve.config import AutoscalingConfig
from skate.serve.exceptions import RayServeException
from support import run_script, until


@serve.deployment
def hello(request):
    return "hello"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_replica": 2}, "Did you mean 'num_replicas'"),
        ({"num_replicas": -1}, "num_replicas cannot be -1"),
        ({"max_ongoing_requests": "5"}, "max_ongoing_requests cannot be '5'"),
        ({"health_check_timeout_s": float("nan")}, "health_check_timeout_s cannot be nan"),
        ({"num_replicas": 2, "autoscaling_config": {}}, 'must be "auto" or left out'),
        ({"autoscaling_config": AutoscalingConfig(upscale_delay_s=-1)}, "upscale_delay_s cannot be -1"),
        ({"autoscaling_config": {"min_replicas": 2}}, r"min_replicas \(2\) is above max_replicas \(1\)"),
        ({"autoscaling_config": {"policy": "mine"}}, "does not support 'policy'"),
        ({"placement_group_bundles": [{"CPU": 1}]}, "does not support 'placement_group_bundles'"),
        ({"ray_actor_options": {"max_restarts": 1}}, "Unknown name 'max_restarts'"),
        ({"ray_actor_options": {"resources": {"GPU": 1}}}, "num_gpus"),
        ({"logging_config": {"log_level": "loud"}}, "log_level must be a level"),
        ({"user_config": bytes(2**20)}, "the limit is 262,144"),
        ({"route_prefix": "/a/"}, "route_prefix must be"),
        ({"route_prefix": "/-/a"}, "Serve's own"),
        ({"name": "a\nb"}, "printable"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_passed(options, message):
    with pytest.raises(ValueError, match=message):
        serve.deployment(**options)


def test_options_are_attributes_and_can_be_changed():
    assert (hello.name, hello.num_replicas, hello.max_ongoing_requests, hello.user_config) == ("hello", 1, 5, None)
    scaled = hello.options(num_replicas=3).options(autoscaling_config={"target_num_ongoing_requests_per_replica": 7})
    assert scaled.autoscaling_config.target_ongoing_requests == 7
    assert scaled.options(num_replicas=2).autoscaling_config is None
    assert hello.options(num_replicas="auto").autoscaling_config == AutoscalingConfig(max_replicas=100)


def test_a_retired_spelling_yields_to_the_current_one_beside_it():
    given = {"upscaling_factor": 2, "upscale_smoothing_factor": None, "smoothing_factor": 0.5}
    config = hello.options(autoscaling_config=given).autoscaling_config
    assert (config.upscaling_factor, config.downscaling_factor) == (2, 0.5)
    assert hello.options(max_ongoing_requests=2).options(max_concurrent_queries=3).max_ongoing_requests == 3


def test_a_user_config_need_not_have_a_truth_value():
    assert hello.options(user_config=numpy.arange(2)).user_config.tolist() == [0, 1]


def test_misuse_names_the_remedy():
    for attempt, remedy in [
        (lambda: serve.run(hello), r"Pass hello.bind\(...\)"),
        (lambda: hello(None), "serve.run"),
        (lambda: hello.bind(1), "Use a class"),
        (lambda: serve.ingress(print)(hello), "below @serve.deployment"),
    ]:
        with pytest.raises(TypeError, match=remedy):
            attempt()
    with pytest.raises(NotImplementedError, match="gRPC"):
        serve.start(grpc_options={"port": 9000})
    assert serve.status().applications == {}


def test_a_taken_port_is_a_clear_error_and_serve_can_start_again(start):
    start()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(RayServeException, match=f"cannot listen on 127.0.0.1:{port}: another program has that"):
            serve.run(hello.bind(), port=port)
    handle = serve.run(hello.bind(), port=0)
    with pytest.raises(RayServeException, match="running already, with request_timeout_s=None"):
        serve.start(http_options={"request_timeout_s": 1})
    with pytest.raises(ValueError, match="must be a class with a method reconfigure"):
        serve.run(hello.options(user_config=1).bind())
    assert fetch() == (200, "hello")
    serve.shutdown()
    until(lambda: not actor_names())
    assert serve.status().applications == {}
    with pytest.raises(RayServeException, match="not running"):
        handle.remote(None)
    serve.start(proxy_location="Disabled")
    serve.run(hello.bind())
    assert handle.remote(None).result() == "hello"
    assert serve.status().proxies == {}


def test_importing_loads_no_server_and_a_missing_extra_is_named():
    source = "import sys, skate.serve._cli; print(*sys.modules); sys.modules['uvloop'] = None; skate.serve.start()"
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "skate.serve" in result.stdout
    assert not {"fastapi", "httptools", "starlette", "uvicorn", "uvloop", "yaml"} & set(result.stdout.split())
    assert "not installed. Run `pip install uvloop`, or" in result.stderr


def test_a_ray_program_runs_and_logs(tmp_path):
    source = """
        import logging, urllib.request
        from ray import serve
        from ray.serve.config import AutoscalingConfig, HTTPOptions
        from ray.serve.handle import DeploymentHandle, DeploymentResponse
        from ray.serve.schema import LoggingConfig

        @serve.deployment
        def talker(request):
            logging.getLogger("ray.serve").info("asked for %s", request.url.path)

        serve.start(http_options=HTTPOptions(port=0))
        serve.run(talker.bind(), name="text", route_prefix="/text")
        serve.run(talker.bind(), name="json", route_prefix="/json", logging_config=LoggingConfig(encoding="JSON"))
        serve.run(talker.options(logging_config={"log_level": "ERROR"}).bind(), name="quiet", route_prefix="/quiet")
        for name in ("text", "json", "quiet"):
            urllib.request.urlopen(urllib.request.Request(f"{serve.get_url()}/{name}", headers={"X-Request-ID": name}))
        serve.shutdown()
    """
    log = run_script(tmp_path, source, command=(sys.executable, "-m", "skate", "run")).stderr
    assert re.search(r"INFO text asked for /text\n", log)
    assert re.search(r" text text 127.0.0.1 GET /text 200 [\d.]+ms\n", log)
    records = [json.loads(line) for line in re.findall(r"\{.*", log)]
    assert {(one["request_id"], one.get("status", one.get("message"))) for one in records} == {
        ("json", "asked for /json"),
        ("json", 200),
    }
    assert len(log.splitlines()) == 4
