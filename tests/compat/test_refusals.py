"""What Skate leaves out can be imported, and fails by name when it is used."""

import sys

import pytest

from support import run_script

SKATE_RUN = (sys.executable, "-m", "skate", "run")


@pytest.mark.parametrize(
    ("setup", "use", "name"),
    [
        ("import ray", "ray.java_function('a', 'b')", "ray.cross_language.java_function"),
        ("from ray import cpp_function", "cpp_function('f')", "ray.cross_language.cpp_function"),
        ("from ray.dag import InputNode", "InputNode()", "ray.dag.InputNode"),
        ("from ray.dag.input_node import InputNode", "InputNode()", "ray.dag.input_node.InputNode"),
        ("import ray", "ray.workflow.run()", "ray.workflow.run"),
        ("import ray", "ray.autoscaler.sdk.request_resources(num_cpus=9)", "ray.autoscaler.sdk.request_resources"),
        ("import ray.util.collective as col", "col.allreduce(1)", "ray.util.collective.allreduce"),
        ("from ray.util import collective", "collective.barrier()", "ray.util.collective.barrier"),
        ("from ray.air.integrations.wandb import setup_wandb", "setup_wandb()", "ray.air.integrations.wandb."),
        ("from ray.dag import DAGNode\nclass Mine(DAGNode[int]): ...", "Mine()", "ray.dag.DAGNode"),
    ],
)
def test_use_is_refused_by_name(tmp_path, setup, use, name):
    result = run_script(tmp_path, f"{setup}\nprint('imported')\n{use}", command=SKATE_RUN, check=False)
    assert result.stdout == "imported\n"
    assert result.stderr.splitlines()[-1].startswith(f"NotImplementedError: Cannot use {name}")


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
