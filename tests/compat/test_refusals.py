"""What Skate leaves out can be imported, and fails by name when it is used."""

import json
import sys

import pytest

from support import run_script

SKATE_RUN = (sys.executable, "-m", "skate", "run")

PROGRAM = """
    import json
    import ray

    def attempt(setup, use):
        exec(setup, names := {"ray": ray, "task": ray.remote(lambda: 1)})
        try:
            exec(use, names)
        except (NotImplementedError, ValueError) as error:
            return str(error)

    print(json.dumps([attempt(setup, use) for setup, use, _ in CASES]))
"""
PPO = "from ray.rllib.algorithms.ppo import PPOConfig"
DATASET = "import ray.data; rows = ray.data.range(1)"


def called(path, name=None):
    module, _, attribute = path.rpartition(".")
    return f"from {module} import {attribute}", f"{attribute}()", name or path


CASES = [
    ("", "ray.java_function('a', 'b')", "ray.cross_language.java_function"),
    called("ray.cpp_function", "ray.cross_language.cpp_function"),
    called("ray.dag.InputNode"),
    called("ray.dag.input_node.InputNode"),
    ("from ray.dag import DAGNode\nclass Mine(DAGNode[int]): ...", "Mine()", "ray.dag.DAGNode"),
    ("", "task.bind()", "ray.dag"),
    ("", "ray.method(tensor_transport='nccl')(print)", "tensor_transport"),
    ("", "ray.put(1, _tensor_transport='nixl')", "_tensor_transport"),
    ("", "ray.workflow.run()", "ray.workflow.run"),
    ("", "ray.autoscaler.sdk.request_resources(num_cpus=9)", "ray.autoscaler.sdk.request_resources"),
    ("import ray.util.collective as col", "col.allreduce(1)", "ray.util.collective.allreduce"),
    ("from ray.util import collective", "collective.barrier()", "ray.util.collective.barrier"),
    *(
        ("", f"task.options(runtime_env=dict({key}='a'))", key)
        for key in ("conda", "container", "image_uri", "java_jars", "nsight")
    ),
    called("ray.util.dask.enable_dask_on_ray"),
    called("ray.util.spark.setup_ray_cluster"),
    called("ray.air.integrations.wandb.setup_wandb"),
    called("ray.train.tensorflow.TensorflowTrainer"),
    called("ray.train.v2.jax.JaxTrainer"),
    called("ray.train.horovod.HorovodTrainer"),
    called("ray.train.xgboost.XGBoostTrainer"),
    called("ray.train.lightgbm.LightGBMTrainer"),
    called("ray.train.batch_predictor.BatchPredictor"),
    ("from ray.train import ScalingConfig", "ScalingConfig(use_tpu=True)", "TPUs"),
    ("from ray.serve import PredictorDeployment", "PredictorDeployment.bind()", "PredictorDeployment"),
    called("ray.serve.air_integrations.PredictorDeployment"),
    called("ray.serve.drivers.DAGDriver"),
    called("ray.serve.llm.LLMConfig"),
    called("ray.serve.config.gRPCOptions", "gRPC"),
    called("ray.data.llm.build_llm_processor"),
    called("ray.data.dataset_pipeline.DatasetPipeline"),
    *(called(f"ray.data.{name}", name) for name in ("DatasetPipeline", "from_spark", "read_sql", "read_tfrecords")),
    *((DATASET, f"rows.{name}()", name) for name in ("repeat", "to_dask", "window", "write_sql", "write_tfrecords")),
    (DATASET, "rows.iter_tf_batches()", "TensorFlow"),
]
NEED_TORCH = [
    (PPO, "PPOConfig().multi_agent(policies={'a', 'b'})", "multi-agent"),
    (PPO, "PPOConfig().framework('tf2')", "tf2"),
    (PPO, "PPOConfig().offline_data(input_='a')", "offline data"),
    called("ray.rllib.algorithms.appo.APPOConfig", "APPO"),
    called("ray.rllib.algorithms.bc.BCConfig"),
    called("ray.rllib.algorithms.dreamerv3.DreamerV3Config"),
    called("ray.rllib.env.policy_client.PolicyClient"),
    called("ray.rllib.policy.policy.Policy"),
    called("ray.rllib.models.modelv2.ModelV2"),
    called("ray.rllib.core.learner.learner.Learner"),
]


@pytest.mark.parametrize("cases", [CASES, pytest.param(NEED_TORCH, marks=pytest.mark.torch)], ids=["most", "rl"])
def test_use_is_refused_by_name(tmp_path, cases):
    messages = json.loads(run_script(tmp_path, PROGRAM.replace("CASES", repr(cases)), command=SKATE_RUN).stdout)
    for (_, use, name), message in zip(cases, messages, strict=True):
        assert message and "Skate does not support" in message and name in message, (use, message)


def test_a_library_may_mention_refused_names_even_in_a_task(tmp_path):
    source = """
        import typing
        import ray
        import ray.util.collective as collective
        from ray.dag import DAGNode

        @ray.remote
        def describe(value: DAGNode | None, other: typing.Optional[DAGNode] = None):
            return isinstance(value, DAGNode) and collective.barrier()

        print(ray.get(describe.remote(1)))
    """
    assert run_script(tmp_path, source, command=SKATE_RUN).stdout == "False\n"
