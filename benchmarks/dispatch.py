"""Times every available dispatcher on the same routing.

    python -m benchmarks.dispatch
    torchrun --standalone --nproc-per-node 8 -m benchmarks.dispatch --trace dispatch.json

Ranks start each call together, and times are medians. Transfer runs from the last rank's start to the last rank's
end, and waiting is what a rank spends before that. GB/s counts (top_k + 1) * tokens * hidden * 2 bytes each way, with
FP8 too; link GB/s counts a token once for each other rank that it must reach. `torch` also shows its two passes, counts
and rows. At one rank, calls are also compared with a plain copy and with HybridEP. On CPUs, pass small sizes.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import dispatch_report as report
from benchmarks import limits
from benchmarks.dispatch_timing import Clock, Stopwatch
from forge.errors import InputError, RunError
from forge.moe.choice import build_dispatcher
from forge.moe.dispatcher import Dispatcher, Layout, TorchDispatcher, count_tokens
from forge.training.world import World

# A dispatcher's name, then its options.
VARIANTS = (
    *("torch", "fused", "fused+fp8", "fused+low_latency"),
    *("deepep", "deepep+low_latency", "hybridep", "hybridep+low_latency"),
)
# Expert i is chosen in proportion to (i + 1) to this power, so skew also loads the first ranks most.
ROUTINGS = {"even": 0.0, "skewed": -1.0}
# Of a round trip, relative to its norm. FP8 keeps three bits of each value.
_TOLERANCE, _FP8_TOLERANCE = 0.01, 0.05

Calls = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    experts: Tensor
    weights: Tensor


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text} is not positive")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--dispatchers", nargs="+", choices=VARIANTS, default=VARIANTS)
    add("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    add("--tokens", nargs="+", type=positive, default=[128, 4096], help="on each rank")
    add("--hidden", type=positive, default=7168)
    add("--experts", type=positive, default=256)
    add("--top-k", type=positive, default=8)
    add("--repeats", type=positive, default=30)
    add("--weighted", action="store_true", help="combine applies the routing weights, and does not only add")
    add("--trace", type=Path, help="write every timed call to this file, for Perfetto")
    add("--delay-ms", type=positive, default=0, help="plant a straggler: one rank starts each call this late")
    add("--delay-rank", type=int, default=0)
    add("--clock-skew-s", type=float, default=0.0, help="plant wrong clocks: each is this far ahead of the last rank's")
    return parser.parse_args(arguments)


def check_options(options: argparse.Namespace, ranks: int) -> None:
    if options.experts % ranks:
        raise InputError(f"the {ranks} ranks must divide --experts {options.experts}")
    if options.top_k > options.experts:
        raise InputError(f"--top-k {options.top_k} is more than --experts {options.experts}")
    if options.delay_rank not in range(ranks):
        raise InputError(f"--delay-rank {options.delay_rank} is not among the {ranks} ranks")


def draw(layout: Layout, tokens: int, routing: str) -> Batch:
    torch.manual_seed(layout.rank)
    popularity = torch.arange(1, layout.num_experts + 1, device=layout.device) ** ROUTINGS[routing]
    return Batch(
        torch.randn(tokens, layout.hidden, dtype=layout.dtype, device=layout.device),
        popularity.expand(tokens, -1).multinomial(layout.top_k),
        torch.randn(tokens, layout.top_k, device=layout.device).softmax(1),
    )


def describe(world: World, layout: Layout, batch: Batch, routing: str) -> report.Case:
    holders = batch.experts // len(layout.own)
    crossings = sum(int((holders == rank).any(1).sum()) for rank in range(world.size) if rank != world.rank)
    link_bytes = sum(world.gather(crossings)) / world.size * batch.tokens[0].nbytes
    return report.Case(len(batch.tokens), routing, (layout.top_k + 1) * batch.tokens.nbytes, link_bytes)


def verify(world: World, layout: Layout, variant: str, dispatcher: Dispatcher, batch: Batch) -> None:
    """A token's weights add up to 1, so with no experts in between it must come back as it left."""
    work = dispatcher.dispatch(batch.tokens, batch.experts, batch.weights)
    returned = dispatcher.combine(work.rows, work.route, work.weights)
    dispatcher.check()
    counts = sum(world.gather(count_tokens(batch.experts, layout.num_experts).cpu()))
    counted = work.counts.tolist() == counts[layout.own.start : layout.own.stop].tolist()
    error = ((returned.float() - batch.tokens).norm() / batch.tokens.float().norm()).item()
    for rank, (right_counts, its_error) in enumerate(world.gather((counted, error))):
        if not right_counts:
            raise RunError(f"{variant} gives the experts of rank {rank} the wrong number of rows")
        if not its_error < (_FP8_TOLERANCE if "fp8" in variant else _TOLERANCE):
            raise RunError(f"{variant} returns the tokens of rank {rank} with a relative error of {its_error:.3g}")


def calls_of(dispatcher: Dispatcher, batch: Batch, weighted: bool) -> Calls:
    def dispatch():
        return dispatcher.dispatch(batch.tokens, batch.experts, batch.weights)

    def combine(work):
        return dispatcher.combine(work.rows, work.route, work.weights if weighted else None)

    calls: Calls = {}
    work = dispatch()
    if isinstance(dispatcher, TorchDispatcher):
        calls["counts"] = lambda: dispatcher.exchange_counts(batch.experts)
        calls["rows"] = lambda: dispatcher.send_rows(batch.tokens, batch.weights, work.route)
    return calls | {"dispatch": dispatch, "combine": lambda: combine(work), "both": lambda: combine(dispatch())}


def captured(call: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def measure(
    stopwatch: Stopwatch, case: report.Case, variant: str, dispatcher: Dispatcher, calls: Calls
) -> Iterator[report.Result]:
    world = stopwatch.world
    modes = {variant: lambda call: call}
    if "low_latency" in variant and world.device.type == "cuda":
        modes[f"{variant}+graph"] = captured  # After the plain calls, which compile the kernels.
    for label, prepare in modes.items():
        for name, call in calls.items():
            call = prepare(call)
            timing = stopwatch.time(call)
            back_to_back_s = stopwatch.back_to_back_s(call) if world.size == 1 else None
            dispatcher.check()
            yield report.Result(case, label, name, timing, back_to_back_s)


def run(world: World, options: argparse.Namespace) -> None:
    def say(text: str) -> None:
        if world.rank == 0:
            print(text, flush=True)

    check_options(options, world.size)
    if options.trace and not world.gather(options.trace.parent.is_dir())[0]:
        raise InputError(f"--trace {options.trace}: there is no folder {options.trace.parent}")
    group = dist.group.WORLD if world.size > 1 else None
    layout = Layout(options.experts, options.top_k, options.hidden, torch.bfloat16, world.device, group)
    delay_s = options.delay_ms / 1e3 if world.rank == options.delay_rank else 0.0
    stopwatch = Stopwatch(world, Clock(world, world.rank * options.clock_skew_s), options.repeats, delay_s)
    say(f"{world.size} x {limits.device_name()} over {dist.get_backend()}")
    say(f"hidden {layout.hidden}, top {layout.top_k} of {layout.num_experts}, medians of {options.repeats} calls")
    if 0 < torch.cuda.device_count() < world.size and "nccl" not in dist.get_backend():
        say("Ranks that share a GPU take turns on it, and gloo copies through the host: these times mean little.")

    results: list[report.Result] = []
    for tokens in options.tokens:
        dispatchers = {}
        for variant in options.dispatchers:
            name, *flags = variant.split("+")
            try:
                sized = replace(layout, max_tokens=tokens)
                dispatchers[variant] = build_dispatcher(name, sized, **dict.fromkeys(flags, True))
            except InputError as error:
                say(f"{variant} is unavailable: {error}")
        for routing in options.routings if dispatchers else ():
            batch = draw(layout, tokens, routing)
            case = describe(world, layout, batch, routing)
            say(report.heading(case))
            for variant, dispatcher in dispatchers.items():
                verify(world, layout, variant, dispatcher, batch)
                calls = calls_of(dispatcher, batch, options.weighted)
                for result in measure(stopwatch, case, variant, dispatcher, calls):
                    results.append(result)
                    say(report.row(result))

    if not results:
        raise InputError("none of the dispatchers can run here")
    if world.size == 1:
        say("\n".join(report.against_limits(results, limits.copy_rate())))
    if options.trace and world.rank == 0:
        report.write_trace(results, options.trace)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        run(World.join(), options)
    except (InputError, RunError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
