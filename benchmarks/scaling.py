"""Time and memory as a set grows."""

import io
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from inputs import Setup
from table import print_row

from facedist.faces.synthetic import draw_face


def scale(setup: Setup) -> None:
    draw_face(0, 0).resize((8, 8)).convert("L").save(file := io.BytesIO(), "JPEG", optimize=True)
    for count in [100] if setup.quick else [1_000_000, 10_000_000]:
        records, out = setup.write_recordio(count, [file.getvalue()]), setup.scratch / "out"
        seconds, peak = _watch([sys.executable, "-m", "facedist", "pack", records, out, "--image-size=8"])
        shutil.rmtree(out)
        notes = f"{1e6 * seconds / count:.1f} us each; at most {peak / 2**20:,.0f} MiB in all its processes"
        print_row(f"Pack {count:,} records of 8x8", ours=f"{seconds:.1f} s", notes=notes)
    for count in [] if setup.quick else [10_000, 1_000_000, 42_000_000]:
        for share in (1, 0.5):
            command = [sys.executable, Path(__file__).with_name("worker_memory.py"), out, str(count), str(share)]
            private = int(subprocess.run(command, check=True, capture_output=True).stdout)
            shutil.rmtree(out)
            print_row(f"Private memory of a worker, {share:.0%} of {count:,} images", ours=f"{private / 2**20:.0f} MiB")


def _watch(command: list[str | Path]) -> tuple[float, int]:
    """Its seconds, and the peak of its processes' proportional memory, in which a shared page counts once."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children()]))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak
