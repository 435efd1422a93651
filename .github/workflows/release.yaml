name: Release
on:
  push: {tags: ["v*"]}
permissions: {contents: read}
defaults:
  run: {shell: bash}
jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.version.outputs.version }}
      registry: ${{ steps.version.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
      - id: version
        name: Check that the tag is the version of the package and the charts
        run: |
          version=${GITHUB_REF_NAME#v}
          expect() { grep -qxF "$2" "$1" || { echo "::error::For the tag $GITHUB_REF_NAME, $1 must have $2"; exit 1; }; }
          expect pyproject.toml "version = \"$version\""
          expect charts/slurmtune/Chart.yaml "version: $version"
          expect charts/slurmtune/Chart.yaml "appVersion: $version"
          expect charts/finetune-run/Chart.yaml "version: $version"
          # An image's name must be in lower case.
          printf '%s\n' "version=$version" "registry=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_OUTPUT"

  test:
    needs: version
    uses: ./.github/workflows/ci.yaml

  # On a runner of each architecture: under emulation, installing torch is too slow.
  images:
    needs: [version, test]
    strategy:
      matrix:
        target: [operator, trainer]
        arch: [amd64, arm64]
    runs-on: ${{ matrix.arch == 'arm64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    timeout-minutes: 60
    permissions: {contents: read, packages: write}
    env:
      TARGET: ${{ matrix.target }}
      IMAGE: ${{ needs.version.outputs.registry }}/${{ matrix.target }}:${{ needs.version.outputs.version }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        if: matrix.target == 'trainer'
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/hostedtoolcache
      - name: Build
        # The label links the package to this repository.
        run: docker build --target "$TARGET" --tag "$IMAGE" --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
      - name: Start it once
        run: |
          if [ "$TARGET" = operator ]; then docker run --rm --read-only "$IMAGE" --version
          else docker run --rm "$IMAGE" python3 -c 'import peft, torch, trl'; fi
      - uses: docker/login-action@v3
        with: {registry: ghcr.io, username: "${{ github.actor }}", password: "${{ github.token }}"}
      - run: docker push "$IMAGE"

  # The version's own names appear only here, once every image has been built.
  publish:
    needs: [version, images]
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      VERSION: ${{ needs.version.outputs.version }}
      REGISTRY: ${{ needs.version.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Build the wheel
        run: pipx run build --wheel --outdir dist
      - id: charts
        name: Package the charts
        run: |
          sed -i "s|^  repository: .*|  repository: $REGISTRY/operator|" charts/slurmtune/values.yaml
          helm package charts/slurmtune charts/finetune-run --destination dist
      # Helm falls back on Docker's credentials.
      - uses: docker/login-action@v3
        with: {registry: ghcr.io, username: "${{ github.actor }}", password: "${{ github.token }}"}
      - name: Join each image's architectures under one tag
        run: |
          for image in "$REGISTRY"/{operator,trainer}:"$VERSION"; do
            docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          done
      - name: Push the charts
        run: for chart in dist/*.tgz; do helm push "$chart" "oci://$REGISTRY/charts"; done
      - name: Create the release, with the wheel
        env: {GH_TOKEN: "${{ github.token }}"}
        run: gh release create "$GITHUB_REF_NAME" dist/*.whl requirements.lock --verify-tag --generate-notes
