"""python -m simulation COUNT"""

import logging
import sys
from collections import Counter
from multiprocessing import Pool

from simulation.history import History


def play(seed):
    try:
        history = History(seed).play()
    except AssertionError as error:
        print(f"seed {seed}: {error}", flush=True)
        return Counter(violations=1)
    run = history.kubernetes.stored
    return Counter({run.status.state if run else "deleted": 1, "jobs": len(history.slurm.jobs)})


if __name__ == "__main__":
    logging.disable()
    count = int(sys.argv[1])
    with Pool() as pool:
        tally = sum(pool.imap_unordered(play, range(count), chunksize=20), Counter())
    violations = tally.pop("violations", 0)
    print(f"{count} histories, {violations} violations:", ", ".join(f"{n} {what}" for what, n in tally.most_common()))
    sys.exit(violations > 0)
