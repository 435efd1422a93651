"""Small valid objects for tests to vary."""

from slurmtune_api.kinds import KINDS
from slurmtune_api.profile import SlurmProfile
from slurmtune_operator.standalone.profile import StandaloneProfile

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


def sweep_manifest(rates=(1e-4, 1e-3), template=None, name="sweep", **spec):
    least = {
        "template": run_manifest(**template or {})["spec"],
        "parameters": [{"path": "training.learningRate", "values": list(rates)}],
    }
    return run_manifest(name) | {"kind": "FineTuneSweep", "spec": least | spec}


def endpoint_manifest(name="endpoint", **spec):
    least = {"apiKeySecretRef": {"name": "endpoint", "key": "key"}} | ({} if "model" in spec else {"runs": ["run"]})
    return run_manifest(name) | {"kind": "FineTuneEndpoint", "spec": least | spec}


def _stored(manifest):
    subject = KINDS[manifest["kind"]].model_validate(manifest)
    subject.metadata.uid, subject.metadata.generation = "0123abcd-0000", 1
    return subject


def a_run(**spec):
    return _stored(run_manifest(**spec))


def a_sweep(*arguments, **spec):
    return _stored(sweep_manifest(*arguments, **spec))


def an_endpoint(**spec):
    return _stored(endpoint_manifest(**spec))


def a_profile(**spec):
    return SlurmProfile.model_validate(profile_manifest(**spec))


def a_standalone_profile(root, user="tuner", **spec):
    least = {"storage": {"root": str(root)}, "runtime": {"python": "/env/bin/python"}}
    return StandaloneProfile.of({"spec": least | spec}, user)
