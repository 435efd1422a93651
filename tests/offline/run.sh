#!/bin/sh
# run.sh PYTHON WHEELS ARGUMENTS: runs that Python with the wheels in front of its own packages, which stay as they are.
python=$1 wheels=$2
shift 2
ls "$wheels"/*.whl >/dev/null 2>&1 || { echo "$wheels has no wheels. Run make wheels where there is a network." >&2; exit 2; }
began=$(date +%s) site=$(mktemp -d) || exit
trap 'rm -rf "$site"' EXIT
trap 'exit 130' INT TERM
PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-compile \
    --no-cache-dir --target "$site" "$wheels"/*.whl || {
    echo "For another Python, run make wheels GPU_PYTHON=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')." >&2
    exit 2
}
export PYTHONPATH="$PWD/crds:$PWD/trainer:$PWD/tests:$site" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1
# Under 9 minutes in all. pytest answers the interrupt with its summary.
timeout --foreground --signal=INT --kill-after=20 $((515 - $(date +%s) + began)) "$python" "$@"
