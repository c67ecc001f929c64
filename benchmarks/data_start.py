"""Times the start on a large data set, beside the time that it takes only to parse the file.

python -m benchmarks.data_start [ROWS]
"""

import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

from forge.config.input_files import DataVersion
from forge.config.model import find_tokenizer
from forge.config.schema import DatasetConfig
from forge.data.columns import PARTS_OF_A_PROMPT
from forge.data.prompts import PromptSet
from forge.data.rows import read_rows, survey
from forge.data.sources import data_files
from forge.data.tokenizer import encode_prompt, load_tokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "how many apples are left when the farmer sells half of them at market for two dollars each".split()  # noqa: SIM905
# A prompt has about 250 bytes and 80 tokens, so the bound clears it at 512 and not at 128.
CASES = (("jsonl", 512), ("jsonl", 128), ("csv", 512), ("parquet", 512))
SAMPLE = 1000


def records(count: int) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=50)) for _ in range(997)]
    for number in range(count):
        repeats = 20 if number % 100_000 == 7 else 1  # A few are too long at either limit.
        yield {"question": f"{number}: {texts[number % 997] * repeats}", "answer": f"Count them.\n#### {number}"}


def write(path: Path, count: int) -> None:
    rows = records(count)
    if path.suffix == ".parquet":
        schema = pyarrow.schema({"question": pyarrow.string(), "answer": pyarrow.string()})
        with pyarrow.parquet.ParquetWriter(path, schema) as parquet:
            while batch := list(islice(rows, 100_000)):
                parquet.write_table(pyarrow.Table.from_pylist(batch, schema))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def parse(path: Path) -> None:
    """The limit: the format's own library makes a dict of each row, and nothing is checked or kept."""
    if path.suffix == ".parquet":
        deque((batch.to_pylist() for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256)), 0)
        return
    with path.open(newline="") as file:
        deque(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file), 0)


def measure(path: Path, max_tokens: int, count: int) -> str:
    """Times are CPU time, which other jobs disturb least."""
    tokenizer = load_tokenizer(find_tokenizer(TOKENIZER))
    config = DatasetConfig(str(path))
    sample = list(islice(read_rows(config), SAMPLE))
    encode_prompt(tokenizer, sample[0], None)
    before = psutil.Process().memory_info().rss
    marks = [time.process_time()]

    def lap() -> float:
        marks.append(time.process_time())
        return marks[-1] - marks[-2]

    survey(config, whole=False, unread=PARTS_OF_A_PROMPT)
    DataVersion.of(config.path, data_files(config), config.streaming)
    preflight = lap()
    prompts = PromptSet(config, tokenizer, max_tokens, seed=0)
    prompts.at(0)
    load = lap()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    parse(path)
    limit = lap()
    for row in sample:
        encode_prompt(tokenizer, row, None)
    return (
        f"{path.suffix[1:]:<8} max_req_tokens={max_tokens}: preflight {preflight:.1f} s, load {load:.1f} s, together "
        f"{(preflight + load) / limit:.1f} times the {limit:.1f} s of parsing; peak memory +{grown / 1e6:.0f} MB; "
        f"{count - len(prompts)} skipped. Tokenising every row would take {lap() * count / len(sample):.0f} s"
    )


def main() -> None:
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    # A process for each case, so that each has a peak of its own.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        for suffix, max_tokens in CASES:
            if not (path := Path(folder, f"rows.{suffix}")).exists():
                write(path, count)
            print(pool.submit(measure, path, max_tokens, count).result(), flush=True)


if __name__ == "__main__":
    main()
