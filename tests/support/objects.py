"""Small valid objects for tests to vary."""

from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun

KEY_REF = {"namespace": "slurm", "name": "jwt", "key": "key"}


def run_manifest(name="run", namespace="default", **spec):
    return {
        "apiVersion": "slurmtune.dev/v1alpha1",
        "kind": "FineTuneRun",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"model": {"source": "org/model"}, "datasets": [{"source": "/data.jsonl"}]} | spec,
    }


def profile_manifest(**spec):
    least = {
        "slurm": {"url": "http://127.0.0.1:1", "jwtKeySecretRef": KEY_REF},
        "tenants": [{"namespace": "default", "user": "tuner"}],
        "storage": {"root": "/home/{user}/runs"},
        "runtime": {"python": "/env/bin/python"},
    }
    identity = {"apiVersion": "slurmtune.dev/v1alpha1", "kind": "SlurmProfile", "metadata": {"name": "default"}}
    return identity | {"spec": least | spec}


def a_run(**spec):
    run = FineTuneRun.model_validate(run_manifest(**spec))
    run.metadata.uid, run.metadata.generation = "0123abcd-0000", 1
    return run


def a_profile(**spec):
    return SlurmProfile.model_validate(profile_manifest(**spec))
