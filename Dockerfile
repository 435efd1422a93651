# Two targets: operator, which has no torch, and trainer, for runtime.image.
ARG BASE=docker.io/library/python:3.12-slim

FROM $BASE AS operator-packages
COPY . /source
RUN python3 -m venv /opt/slurmtune \
    && /opt/slurmtune/bin/pip install --no-cache-dir --constraint /source/requirements.lock '/source[operator]' \
    && /opt/slurmtune/bin/pip uninstall --yes pip

# Only the dependencies: the operator sends the trainer's own code with each run.
FROM $BASE AS trainer
ARG CUDA=13.0
ARG TORCH_WHEELS=
# Any value adds lm-eval, for evaluation.benchmarks.
ARG BENCHMARKS=
# Triton compiles a small C module for each kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
COPY crds /source/crds
COPY trainer /source/trainer
RUN PYTHONPATH=/source/crds:/source/trainer python3 -c 'import os, pathlib; \
from slurmtune_trainer.launcher.venvs import build; \
build(pathlib.Path("/opt/slurmtune"), {"cuda": os.environ["CUDA"], "torchWheels": os.getenv("TORCH_WHEELS")})' \
    && { [ -z "$BENCHMARKS" ] || /opt/slurmtune/bin/pip install --no-cache-dir --no-compile --no-deps \
        --requirement /source/trainer/slurmtune_trainer/launcher/requirements-benchmarks.txt; } \
    && rm -r /source && { python3 -m compileall -qq -j 0 /opt/slurmtune/lib || true; }
# enroot adds the GPUs and their driver to an image that asks for them.
ENV PATH=/opt/slurmtune/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM $BASE AS operator
COPY --from=operator-packages /opt/slurmtune /opt/slurmtune
ENV PATH=/opt/slurmtune/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["slurmtune-operator"]
