"""The timers side by side, on a kernel of about 2 µs and one of about 200 µs. Needs a GPU."""

import argparse

from heuristics import schedule
from shmoo.pool import Launcher
from shmoo.settings import CHOICES, Settings
from shmoo.tuning.measurer import Measurer
from shmoo.tuning.session import open_pool
from shmoo.workload import Workload

SHAPES = ((8, 24, 7, 7), (256, 152, 56, 56))


def main() -> None:
    with open_pool(Settings(), Launcher(), problems=1) as pool:
        for shape in SHAPES:
            workload = Workload("batch_norm", "float16", *shape)
            for timer in CHOICES["timer"]:
                measurer = Measurer(pool.stations[0], Settings(timer=timer))
                if not measurer.timed:
                    raise SystemExit("this benchmark needs a GPU")
                pick = schedule(workload.problem(), measurer.device)
                row = measurer.measure(workload, pick, measurer.build(workload, pick).result())
                figure = f"{row.time_us:.2f} us, spread {row.spread_us:.2f}" if row.time else row.message
                print(f"{measurer.environment.card}, {workload}, {timer}: {figure}")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
