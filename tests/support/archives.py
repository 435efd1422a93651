"""The archives of tests/frozen."""

import lzma
import subprocess


def unpack(archive, folder):
    """Not by tarfile, which in Debian 12's Python has no filters and would keep the owners."""
    subprocess.run(
        ["tar", "--extract", "--no-same-owner", "-C", folder], input=lzma.decompress(archive.read_bytes()), check=True
    )
