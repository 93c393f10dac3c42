"""`ray` as a name for Skate. The alias changes a whole interpreter, so each test has its own."""

import os
import subprocess
import sys

import pytest

from support import run_script

SKATE_RUN = (sys.executable, "-m", "skate", "run")


@pytest.fixture
def other_ray(tmp_path):
    """The environment of a machine on which Ray is installed."""
    package = tmp_path / "installed" / "ray"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("__version__ = 'other'")
    (package / "only_in_ray.py").touch()
    return {"PYTHONPATH": str(package.parent)}


@pytest.fixture(params=["without Ray", "with Ray"])
def output_of(request, tmp_path, other_ray):
    env = other_ray if request.param == "with Ray" else {}
    return lambda source: run_script(tmp_path, source, env=env, command=SKATE_RUN).stdout.splitlines()


def test_each_submodule_is_its_twin(output_of):
    lines = output_of("""
        import importlib, sys

        for name in ["actor", "cloudpickle", "exceptions", "util.queue", "util", "util.placement_group"]:
            module = importlib.import_module(f"ray.{name}")
            print(module is sys.modules[f"skate.{name}"], module.__name__ == module.__spec__.name == f"skate.{name}")
    """)
    assert lines == ["True True"] * 6


def test_the_top_level_is_a_proxy_with_rays_version(output_of):
    lines = output_of("""
        import importlib.metadata
        import ray, skate
        from ray import *

        print(ray.__version__, importlib.metadata.version("ray"), skate.__version__ != ray.__version__)
        print(all(getattr(ray, name) is getattr(skate, name) for name in set(skate.__all__) - {"__version__"}))
        print(remote is skate.remote, map.__module__, "util" in dir(ray))
        try:
            ray.nonsense
        except AttributeError as error:
            print("'nonsense'" in str(error), "Skate" in str(error))
    """)
    assert lines == ["2.61.0 2.61.0 True", "True", "True builtins True", "True True"]


def test_importing_a_module_leaves_the_function_of_the_same_name(output_of):
    lines = output_of("""
        from ray.util.placement_group import PlacementGroup, placement_group
        import ray, skate

        print(ray.util.placement_group is skate.util.placement_group is placement_group)
    """)
    assert lines == ["True"]


def test_probes_find_only_what_can_be_imported(output_of):
    lines = output_of("""
        from importlib.util import find_spec

        for name in ["ray", "ray.util", "ray.util.queue", "ray.only_in_ray", "ray.util.nonsense", "raymond"]:
            print(find_spec(name) is not None)
        try:
            import ray.only_in_ray
        except ModuleNotFoundError as error:
            print(error.name)
    """)
    assert lines == ["True", "True", "True", "False", "False", "False", "ray.only_in_ray"]


def test_the_alias_reaches_tasks_actors_and_their_subprocesses(output_of):
    lines = output_of("""
        import subprocess, sys
        import ray

        def versions():
            import ray.util.queue
            probe = "import ray.exceptions; print(ray.__version__, ray.exceptions.__name__)"
            child = subprocess.check_output([sys.executable, "-c", probe], text=True)
            return ray.__version__, ray.util.queue.__name__, *child.split()

        @ray.remote
        class Asker:
            def ask(self):
                return ray.get(ray.remote(versions).remote())

        ray.init(num_cpus=2)
        elsewhere = ray.remote(versions).options(runtime_env={"env_vars": {"PYTHONPATH": "/nowhere"}})
        refs = [ray.remote(versions).remote(), Asker.remote().ask.remote(), elsewhere.remote()]
        for answer in [versions(), *ray.get(refs)]:
            print(*answer)
    """)
    assert lines == ["2.61.0 skate.util.queue 2.61.0 skate.exceptions"] * 4


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_the_alias_reaches_multiprocessing(output_of, method):
    lines = output_of(f"""
        import multiprocessing
        import ray

        def version():
            return ray.__version__

        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                print(pool.apply(version))
    """)
    assert lines == ["2.61.0"]


def test_a_subprocess_that_does_not_import_ray_loads_nothing(output_of):
    lines = output_of("""
        import subprocess, sys

        subprocess.run([sys.executable, "-c", "import sys; print('skate' in sys.modules)"])
    """)
    assert lines == ["False"]


def test_a_subprocess_without_skate_is_told_why(output_of):
    lines = output_of("""
        import subprocess, sys

        subprocess.run([sys.executable, "-S", "-c", "import ray"], stderr=sys.stdout)
    """)
    assert "this Python cannot import Skate" in lines[-1]


def test_a_second_call_changes_nothing(tmp_path, other_ray):
    source = """
        import os, sys
        import skate

        skate.alias_ray()
        import ray
        before = list(sys.meta_path), list(sys.path), dict(os.environ), ray
        ray.init(num_cpus=1)
        skate.alias_ray()
        print(before[:2] == (sys.meta_path, sys.path), before[2].items() <= os.environ.items())
        print(ray is sys.modules["ray"], os.environ["PYTHONPATH"].split(os.pathsep)[1:])
    """
    lines = run_script(tmp_path, source, env=other_ray).stdout.splitlines()
    assert lines == ["True True", f"True {[other_ray['PYTHONPATH']]}"]


def test_after_init_it_is_refused_until_shutdown(tmp_path):
    source = """
        import skate

        skate.init(num_cpus=1)
        try:
            skate.alias_ray()
        except RuntimeError as error:
            print(error)
        skate.shutdown()
        skate.alias_ray()
        print(skate.get(skate.remote(lambda: __import__("ray").__version__).remote()))
    """
    refusal, version = run_script(tmp_path, source).stdout.splitlines()
    assert "before skate.init()" in refusal
    assert version == "2.61.0"


def test_after_ray_itself_it_is_refused(other_ray):
    command = [sys.executable, "-c", "import ray, skate; skate.alias_ray()"]
    errors = subprocess.run(command, env=os.environ | other_ray, capture_output=True, text=True).stderr
    assert "RuntimeError" in errors
    assert "before `import ray`" in errors


def test_the_jobs_client_is_found_under_each_of_rays_paths(output_of):
    lines = output_of("""
        import ray, skate
        from ray.cluster_utils import Cluster
        from ray.dashboard.modules.job import sdk
        from ray.dashboard.modules.job.common import JobStatus
        from ray.dashboard.modules.job.pydantic_models import JobDetails
        from ray.dashboard.modules.job.sdk import JobSubmissionClient

        jobs = skate.job_submission
        print(sdk is ray.job_submission is jobs, Cluster is skate.cluster_utils.Cluster)
        print(JobStatus is jobs.JobStatus, JobDetails is jobs.JobDetails, JobSubmissionClient.__module__)
    """)
    assert lines == ["True True", "True True skate.job_submission"]
