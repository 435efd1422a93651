name: CI
on:
  push: {branches: [main]}
  pull_request:
  workflow_call:
permissions: {contents: read}
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      image: debian:12
      # The local cluster starts only where the host's name resolves to loopback.
      # It runs the operator in a mount namespace, as its Pod would, which takes the right to mount.
      options: --init --hostname localhost --shm-size 1g --cap-add SYS_ADMIN --security-opt apparmor=unconfined
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends bzip2 ca-certificates git procps python3-venv
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
        with: {micromamba-binary-path: /usr/local/bin/micromamba, init-shell: none, generate-run-shell: false}
      - run: .ci/run
      - run: make test-extended
