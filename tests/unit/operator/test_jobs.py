import pytest

from slurmtune_operator.run.job_spec import environment_of, variables_of
from slurmtune_operator.run.site import Site
from slurmtune_operator.slurm.protocol import RejectedError
from support.scenario import Scenario, training

STANDARD = "/usr/local/bin:/usr/bin:/bin:/opt/slurm/bin"
SHARED = {
    "resources": {"cpusPerGpu": 8, "memoryPerGpu": "40Gi", "timeLimit": "10h"},
    "scheduling": {"partitions": ["general"], "qos": "low", "exclude": ["node-[0-1]"]},
    "prepare": {"scheduling": {"partitions": ["cpu"]}, "resources": {"cpusPerGpu": 16}},
    "evaluate": {"scheduling": {"qos": "high"}},
}


def test_each_stage_has_its_own_placement():
    scheduling = {"qos": "normal", "exclude": ["node-7"], "constraint": "h200"}
    scenario = Scenario(SHARED, resources={"gpus": 12, "timeLimit": "90s"}, scheduling=scheduling)
    jobs = [scenario.request, scenario.finishes("train").request, scenario.finishes("evaluate").request]
    assert [
        (job.gpus, job.nodes, job.cpus_per_task, job.memory_per_cpu_mib, job.time_limit_minutes) for job in jobs
    ] == [
        (0, 1, 16, 2560, 600),
        (12, 2, 8, 5120, 2),
        (1, 1, 8, 5120, 600),
    ]
    assert [(job.scheduling.partitions, job.scheduling.qos, job.scheduling.constraint) for job in jobs] == [
        (["cpu"], "normal", None),
        (["general"], "normal", "h200"),
        (["general"], "high", "h200"),
    ]
    assert all(job.scheduling.exclude == ["node-[0-1]", "node-7"] for job in jobs)


def test_jobs_with_no_gpu_fit_a_small_worker_by_default():
    def shape(request):
        return request.cpus_per_task, request.cpus_per_task * request.memory_per_cpu_mib // 1024

    assert (shape(Scenario().request), shape(training().request)) == ((2, 10), (4, 16))
    ends = [training(output={"merge": merge}).finishes("evaluate", scoring_gpus=0) for merge in (False, True)]
    assert [shape(end.request) for end in ends] == [(2, 10), (2, 10)]


@pytest.mark.parametrize(
    ("name", "of_profile", "of_run", "expected"),
    [
        ("PATH", None, "/opt/x:$PATH", f"/opt/x:{STANDARD}"),
        ("PATH", None, "/opt/x", f"/opt/x:{STANDARD}"),
        ("PATH", "/slurm/bin:$(PATH)", "/opt/x:${PATH}:/opt/y", f"/opt/x:/slurm/bin:{STANDARD}:/opt/y"),
        ("LD_LIBRARY_PATH", "/site", "/mine:$LD_LIBRARY_PATH", "/mine:/site"),
        ("LD_LIBRARY_PATH", None, "/mine:$LD_LIBRARY_PATH", "/mine"),
        ("PYTHONPATH", "/site", "$HOME/lib::/x", "$HOME/lib::/x"),
        ("WORDS", "earlier", "a:$WORDS", "a:$WORDS"),
    ],
)
def test_a_search_path_extends_its_earlier_value_and_nothing_else_is_expanded(name, of_profile, of_run, expected):
    profile = {"env": [{"name": name, "value": of_profile}] if of_profile else []}
    scenario = Scenario(profile, env=[{"name": name, "value": of_run}])
    site = Site.of(scenario.run, scenario.profile)
    values = {variable.name: variable.value for variable in variables_of(scenario.run, site)}
    assert environment_of(site, scenario.job_spec, "code", values)[name] == expected


def test_no_user_text_is_in_a_script():
    hostile = Scenario(datasets=[{"source": "/it's $(reboot) `a`.json"}])
    assert hostile.request.script == Scenario().request.script
    assert hostile.job_spec.recipe.datasets[0].source == "/it's $(reboot) `a`.json"


def test_only_prepare_carries_the_source_and_later_stages_use_its_copy(monkeypatch):
    scenario = Scenario()
    prepare = scenario.request
    monkeypatch.setattr("slurmtune_operator.run.jobs.code_digest", lambda: "of-a-newer-operator")
    train = scenario.finishes("train").request
    assert len(train.script) < 2000 < len(prepare.script) < 4 * 2**20
    assert train.environment["SLURMTUNE_CODE"] == prepare.environment["SLURMTUNE_CODE"]


def test_gpus_are_real_unless_emulated_and_zero_means_cpus():
    cases = [training(), training({"gpus": {"emulated": True}}), training(resources={"gpus": 0})]
    assert [(case.request.gpus, case.job_spec.cuda) for case in cases] == [(1, True), (1, False), (0, False)]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"resources": {"gpus": 9, "nodes": 1}}, "9 GPUs do not fit in 1 nodes of 8"),
        ({"lora": {"overrides": {"padding": "x" * 130_000}}}, "over 120 KiB"),
    ],
)
def test_a_job_that_could_not_start_is_refused_before_prepare(spec, words):
    with pytest.raises(RejectedError, match=words):
        Scenario(**spec)


def test_the_profile_decides_the_account_the_folders_the_python_and_the_nodes():
    profile = {
        "tenants": [{"namespace": "default", "user": "ada", "account": "lab"}],
        "storage": {"root": "/r", "scratch": "/s/{user}", "cache": "/c/{user}"},
        "runtime": {"nodePython": "/opt/{user}/python"},
        "gpus": {"perNode": 2},
    }
    scenario = training(profile, resources={"gpus": 4})
    request, job_spec = scenario.request, scenario.job_spec
    assert (request.account, request.nodes, request.environment["SLURMTUNE_PYTHON"]) == ("lab", 2, "/opt/ada/python")
    assert (job_spec.directory, job_spec.scratch, job_spec.cache) == ("/r/default/run", "/s/ada/default/run", "/c/ada")
