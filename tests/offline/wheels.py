"""Gathers the wheels that a GPU machine with torch and the usual scientific packages lacks, in the locked releases."""

import argparse
import re
import subprocess
import sys
import zipfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
LIMIT_BYTES = 50 * 2**20
PACKAGES = [
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("jsonschema", "jsonschema-specifications", "referencing", "rpds-py"),
    *("transformers", "tokenizers", "huggingface-hub", "httpx2", "httpcore2", "truststore", "accelerate", "peft"),
    *("trl", "datasets", "dill", "multiprocess", "bitsandbytes", "fla-core", "einops"),
    *("xxhash", "nvidia-ml-py", "hypothesis", "sortedcontainers"),
]


def download(folder, python, machine):
    # pip matches a platform's tag exactly, so each one that an installed glibc would take is named.
    platforms = [f"manylinux2014_{machine}", *(f"manylinux_2_{minor}_{machine}" for minor in range(17, 29))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={platform}" for platform in platforms)]
    command += [f"--constraint={PROJECT / 'requirements.lock'}", f"--dest={folder}"]
    if subprocess.run([*command, *PACKAGES]).returncode:
        sys.exit(f"pip found no wheels for Python {python} on {machine}. Check GPU_PYTHON and GPU_MACHINE.")


def keep_one_cuda(wheel, cuda):
    """bitsandbytes has a library for each release of CUDA and ROCm. It loads the newest that is not after torch's."""
    major, minor = map(int, cuda.split("."))
    with zipfile.ZipFile(wheel) as whole:
        files = {info: whole.read(info) for info in whole.infolist()}
    names = {info.filename for info in files}
    for_gpus = {name for name in names if re.search(r"/libbitsandbytes_(?!cpu)", name)}
    usable = [name for n in range(minor + 1) if (name := f"bitsandbytes/libbitsandbytes_cuda{major}{n}.so") in names]
    if not usable:
        sys.exit(f"{wheel.name} has no library for CUDA {cuda}. Set GPU_CUDA to that machine's torch.version.cuda.")
    dropped = for_gpus - {usable[-1]}
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as slim:
        for info, content in files.items():
            if info.filename.endswith(".dist-info/RECORD"):
                lines = content.decode().splitlines(keepends=True)
                content = "".join(line for line in lines if line.partition(",")[0] not in dropped)
            if info.filename not in dropped:
                slim.writestr(info, content)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name in ("python", "cuda", "machine"):
        parser.add_argument(f"--{name}", required=True)
    arguments = parser.parse_args()
    if not re.fullmatch(r"\d+\.\d+", arguments.cuda):
        sys.exit("GPU_CUDA must be a release such as 13.0.")
    for earlier in arguments.folder.glob("*.whl"):  # two releases of one package would stop the install
        earlier.unlink()
    download(arguments.folder, arguments.python, arguments.machine)
    keep_one_cuda(next(arguments.folder.glob("bitsandbytes-*.whl")), arguments.cuda)
    sizes = [wheel.stat().st_size for wheel in arguments.folder.glob("*.whl")]
    print(f"{arguments.folder} has {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB in all.")
    if sum(sizes) > LIMIT_BYTES:
        sys.exit("That is over 50 MiB.")


if __name__ == "__main__":
    main()
