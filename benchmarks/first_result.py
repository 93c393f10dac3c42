"""The shortest useful Ray program. It reports its first result, then idles until its input closes."""

import sys

import ray

ray.init(num_cpus=int(sys.argv[1]), include_dashboard=False)
print("result", ray.get(ray.remote(lambda: "arrived").remote()), flush=True)
sys.stdin.read()
