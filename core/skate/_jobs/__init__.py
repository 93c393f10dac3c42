"""Submitted jobs.

The `manager`, in the HTTP server, starts one `runner` for each job. That is a driver with the job's `runtime_env`, so
the job has its own copy of its code. Its one actor, the `supervisor`, holds the job's resources and runs its command.
Whichever of these dies, the cluster's own clean-up ends all that is below it.
"""
