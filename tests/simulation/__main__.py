"""python -m simulation COUNT [kubernetes|store|standalone]"""

import logging
import sys
from collections import Counter
from multiprocessing import Pool

from simulation.kinds import KINDS
from simulation.standalone import WORLDS


def play(seed):
    kind = list(KINDS)[seed % len(KINDS)]
    try:
        history = KINDS[kind](seed, parts=WORLDS[(*sys.argv[2:], "kubernetes")[0]]).play()
    except AssertionError as error:
        print(f"{kind}, seed {seed}: {error}", flush=True)
        return Counter(violations=1)
    state = history.subject.status.state if history.subject else "deleted"
    return Counter({f"{kind}s {state}": 1, "jobs": len(history.slurm.jobs)})


if __name__ == "__main__":
    logging.disable()
    count = int(sys.argv[1])
    with Pool() as pool:
        tally = sum(pool.imap_unordered(play, range(count), chunksize=20), Counter())
    violations = tally.pop("violations", 0)
    print(f"{count} histories, {violations} violations:", ", ".join(f"{n} {what}" for what, n in sorted(tally.items())))
    sys.exit(violations > 0)
