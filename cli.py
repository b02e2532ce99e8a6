"""The `fumo` command. Each subcommand is one call of a documented function, imported only when it runs."""

import gc
import json
import logging
import os
import re
import signal
import sys
from collections import Counter
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from tqdm import tqdm
from typer import Argument, Option
from typer.core import TyperCommand

import fumo_priors
import fumo_train
from fumo_priors.errors import FumoError
from fumo_priors.runtime.progress import counted, first_few, human_bytes, log

if TYPE_CHECKING:
    from fumo_priors.datasets.sources import Source

app = typer.Typer(
    help="Precompute, inspect and train from reflection priors.",
    epilog="Exit status: 0 all done, 1 some inputs failed, 2 refused. Running a command again continues it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = self._with_lists_spelled_out(args)
        # Of an option that is given twice, only the last would count.
        for option, count in Counter(self.make_parser(ctx).parse_args(args=list(args))[2]).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise FumoError(f"{option.opts[0]} is given {count} times, and this command takes one.")
        return super().parse_args(ctx, args)

    def _with_lists_spelled_out(self, args: list[str]) -> list[str]:
        """`--truth A B` as `--truth A --truth B`, since an option cannot take a list of any length.

        Until the command has its own argument, a further word is that, as in `--truth A OUTPUTS`.
        """
        options = {name: one for one in self.params for name in one.opts if name.startswith("-")}
        spelled: list[str] = []
        has_argument, listing, is_value = False, None, False
        for word in args:
            if is_value:
                is_value = False
            elif word.startswith("-"):
                option = options.get(name := word.partition("=")[0])
                is_value = bool(option) and "=" not in word and not getattr(option, "is_flag", False)
                listing = name if option and (option.metavar or "").endswith("...") and option.multiple else None
            elif listing and has_argument:
                spelled.append(listing)
            else:
                has_argument = True
            spelled.append(word)
        return spelled


command = app.command(cls=_Command)


def _output(metavar: str, description: str) -> Any:
    return Option("--output", "-o", metavar=metavar, help=description)


SOURCE_HELP = "An image, a folder (paired or not) or a manifest."
StorePath = Annotated[str, Argument(metavar="STORE", help="A store made by `fumo precompute`.")]
Mixed = Annotated[Path | None, Option(metavar="DIR", help="Mixed images, where the layout is not recognised.")]
Target = Annotated[Path | None, Option(metavar="DIR", help="Their clean targets, under the same names.")]
Reflection = Annotated[Path | None, Option(metavar="DIR", help="Their reflection layers, if any.")]
Workers = Annotated[int | None, Option(metavar="N", help="Parallel workers.  [default: one for each core]")]
Seed = Annotated[int, Option(metavar="S", help="The same seed gives the same result.")]
Backend = Annotated[
    Literal["auto", "vllm", "server", "transformers"] | None,
    Option(help="How to run a vision-language model.  [default: auto]"),
]
Server = Annotated[
    list[str] | None,
    Option(metavar="URL", help="A `vllm serve` address; repeat for more. Its key goes in VLLM_API_KEY."),
]
Plugin = Annotated[Path | None, Option(metavar="FILE.py", help="Run this file, which has a method of your own.")]
Panoramas = Annotated[Path | None, Option(metavar="DIR", help="HDR panoramas, for `glass` and `faint` to reflect.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Config = Annotated[Path | None, Option(metavar="TOML", help="Further settings; see manifests/.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fumo {version('fumo')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@command
def demo(
    output: Annotated[Path, _output("DIR", "Where its files go.")] = Path("fumo-demo"),
    train: Annotated[bool, Option("--train", help="Go on to fine-tune the light remover.")] = False,
) -> None:
    """Run the main job on sample photos, with no GPU."""
    result = fumo_train.run_demo(output, train=train)
    _print_summary(result.summary)
    if result.scores:
        from fumo_train.evaluation.tables import as_table

        _say(f"\n{as_table(result.scores, per_image=False)}\nThe results are in {result.outputs}")
    _say(f"\nBefore and after the light remover: {result.picture}")
    _say(f"Open the report: {result.report}")


@command
def manifest(
    output: Annotated[Path, _output("FILE", "The manifest to write (.jsonl).")],
    source: Annotated[Path | None, Argument(metavar="[FOLDER]", help=SOURCE_HELP)] = None,
    mixed: Mixed = None,
    target: Target = None,
    reflection: Reflection = None,
    holdout: Annotated[
        float, Option(metavar="FRACTION", help="Put this share, in whole scenes, in NAME.holdout.jsonl.")
    ] = 0.0,
    seed: Seed = 0,
    unpaired: Annotated[bool, Option("--unpaired", help="Take every image as a photo of its own.")] = False,
    split_real: Annotated[bool, Option(help="Put a dataset's own test pairs in NAME.test.jsonl.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace manifests that differ.")] = False,
) -> None:
    """Pair up a dataset, and split it by scene."""
    result = fumo_priors.make_manifest(
        _sources([source] if source else [], mixed, target, reflection)[0],
        output,
        holdout=holdout,
        seed=seed,
        unpaired=unpaired,
        split_real=split_real,
        overwrite=overwrite,
    )
    for path, count in result.written.items():
        _say(f"{path}: {counted(count, 'sample')}, {result.paired[path]:,} paired")
    _finish(result.failures)


@command
def synth(
    photos: Annotated[Path, Argument(metavar="PHOTOS", help="Photos without reflections.")],
    output: Annotated[Path, _output("DIR", "Where the pairs and their manifest go.")],
    count: Annotated[int, Option(metavar="N", help="How many pairs to make.")],
    seed: Seed = 0,
    recipe: Annotated[
        Literal["paper", "varied", "glass", "faint"],
        Option(help="The paper's blend, ours, or ours from the physics of glass, with strong or faint reflections."),
    ] = "varied",
    size: Annotated[int, Option(metavar="N", help="The side of each square image.")] = 512,
    panoramas: Panoramas = None,
    workers: Workers = None,
) -> None:
    """Make training pairs from ordinary photos."""
    result = fumo_train.synthesize(
        photos, output, count, seed=seed, recipe=recipe, size=size, workers=workers, panoramas=panoramas
    )
    _say(f"{result.manifest}: {counted(result.count, 'pair')} ({result.made:,} new)")
    _finish(result.failures)


@command
def precompute(
    output: Annotated[str, _output("STORE", "The Zarr store to create or continue.")],
    sources: Annotated[list[Path] | None, Argument(metavar="SOURCE...", help=SOURCE_HELP)] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="ID|DIR|light",
            help="The scorer.  [default: the store's own; else Qwen2.5-VL-7B with a GPU or --server; else light]",
        ),
    ] = None,
    backend: Backend = None,
    server: Server = None,
    size: Annotated[
        str | None, Option(metavar="N|native", help="The short side in the store.  [default: its own, or 768]")
    ] = None,
    only: Annotated[Literal["scores", "maps"] | None, Option(help="Run one stage only.")] = None,
    workers: Workers = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Join this Dask scheduler, and start no local cluster.")
    ] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Do one of N shares of the photos.")] = None,
    config: Config = None,
    import_priors: Annotated[
        bool, Option("--import-priors", help="Take the manifest's .npy `prior` files in place of scoring.")
    ] = False,
    verify: Annotated[bool, Option("--verify", help="First read the store back, and redo what is damaged.")] = False,
    add: Annotated[bool, Option("--add", help="Keep the store's sources that share photos with these.")] = False,
    replace: Annotated[bool, Option("--replace", help="Make the store list exactly these sources.")] = False,
    limit: Annotated[int | None, Option(metavar="N", help="Take a seeded sample of N photos, to try a scorer.")] = None,
    mixed: Mixed = None,
    target: Target = None,
    reflection: Reflection = None,
) -> None:
    """Score photos and write their priors into a store."""
    result = fumo_priors.precompute(
        _sources(sources or [], mixed, target, reflection),
        output,
        model=model,
        backend=backend,
        server=server,
        size=size,
        only=only,
        workers=workers,
        scheduler=scheduler,
        shard=shard,
        config=config,
        import_priors=import_priors,
        verify=verify,
        add=add,
        replace=replace,
        limit=limit,
    )
    counts, names = result.sources.values(), Counter(Path(origin).name for origin in result.sources)
    by_source = [
        f"{Path(origin).name if names[Path(origin).name] == 1 else origin} {count.samples:,}"
        for origin, count in result.sources.items()
    ]
    by_source[10:] = [f"and {len(by_source) - 10:,} more"] if len(by_source) > 10 else []
    _say(
        f"{output}: {sum(one.complete for one in counts):,} of {counted(sum(one.samples for one in counts), 'sample')} "
        f"complete, {sum(one.paired for one in counts):,} paired (by source: {', '.join(by_source)}; "
        f"this run scored {result.scored:,} and mapped {result.mapped:,})"
    )
    _finish(result.failures)


@command
def inspect(
    store: Annotated[str, Argument(metavar="STORE|RUN", help="A store, or a run of `fumo train`.")],
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID...|RUN...]", help="Samples to describe and draw, or further runs.")
    ] = None,
    as_json: Json = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report that opens from disk.")] = None,
    png: Annotated[Path | None, Option(metavar="FILE", help="Draw a labelled sheet.")] = None,
    verify: Annotated[bool, Option("--verify", help="Read every array back against its checksum.")] = False,
    against: Annotated[str | None, Option(metavar="STORE", help="List pictures that are in both stores.")] = None,
) -> None:
    """Summarise a store and judge its priors, or compare runs."""
    from fumo_priors.runtime.weights import names_a_run

    if names_a_run(store):
        if html or png or verify or against:
            raise FumoError("--html, --png, --verify and --against are for stores, and this is a run.")
        from fumo_train.runs.inspection import format_runs

        runs = fumo_train.inspect_runs([store, *(ids or ())])
        return print(json.dumps(runs, indent=2)) if as_json else _say(format_runs(runs))
    summary = fumo_priors.inspect_store(store, ids or (), verify=verify, against=against, html=html, png=png)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        _print_summary(summary)
    for file in filter(None, (html, png)):
        log.info(f"Wrote {file}")
    raise typer.Exit(1 if summary["damaged"] else 0)


@command
def curate(
    store: StorePath,
    output: Annotated[Path, _output("FILE", "The manifest to write (.jsonl).")],
    against: Annotated[list[str] | None, Option(metavar="STORE...", help="Drop what overlaps these stores.")] = None,
    keep: Annotated[list[str] | None, Option(metavar="ID|FLAG...", help="Keep these samples or kinds of flag.")] = None,
    drop: Annotated[list[str] | None, Option(metavar="ID|FLAG...", help="Drop these, flagged or not.")] = None,
    align: Annotated[bool, Option("--align", help="Keep shifted pairs, with moved copies of their targets.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a manifest that differs.")] = False,
) -> None:
    """Write a manifest without the flagged samples.

    The flags are duplicate, overlap, other-scene, turned, swapped, no-difference and shifted.
    """
    result = fumo_priors.curate_store(
        store, output, against=against or (), keep=keep or (), drop=drop or (), align=align, overwrite=overwrite
    )
    kinds = Counter(flags[0].kind for flags in result.left_out.values())
    _say(f"{output}: {counted(result.kept, 'sample')} kept" + f", {result.aligned:,} of them aligned" * align)
    reasons = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    _say(
        f"{output.with_name(result.left_out_list.name)}: {len(result.left_out):,} left out"
        + f" ({reasons})" * bool(kinds)
    )
    _say(f"To list only the kept ones in the store: fumo precompute {quote(str(output))} -o {quote(store)} --replace")


@command
def compare(
    stores: Annotated[list[str], Argument(metavar="STORE...", help="Stores that share photos.")],
    maps: Annotated[list[Path] | None, Option(metavar="TOML...", help="Map settings to try on the evidence.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Use a seeded sample of N photos.")] = None,
    png: Annotated[Path | None, Option(metavar="FILE", help="Draw the photos on which they differ most.")] = None,
    as_json: Json = False,
) -> None:
    """Say which scorer, prompt or map settings follow the true reflection best."""
    from fumo_priors.report.comparison_text import format_comparison

    result = fumo_priors.compare_stores(stores, maps=maps or (), limit=limit, png=png)
    if png:
        log.info(f"Wrote {png}")
    print(json.dumps(result, indent=2)) if as_json else _say(format_comparison(result))


@command
def prune(
    store: StorePath,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what it would free.")] = False,
    evidence: Annotated[bool, Option("--evidence", help="Also free the scorer's answers for unlisted photos.")] = False,
) -> None:
    """Free the old maps and the unlisted samples of a store."""
    result = fumo_priors.prune_store(store, dry_run=dry_run, evidence=evidence)
    parts = [f"{human_bytes(result.old_maps)} of old maps", f"{human_bytes(result.unlisted)} of unlisted samples"]
    parts.append(f"{human_bytes(result.evidence)} of their evidence" if evidence else "no evidence")
    _say(f"{store}: {'would free about' if dry_run else 'freed'} {human_bytes(result.freed)} ({', '.join(parts)})")


@command
def export(
    store: StorePath, output: Annotated[Path, _output("DIR", "Where the files go.")], workers: Workers = None
) -> None:
    """Write .npy priors and JSONL for the FUMO authors' scripts."""
    result = fumo_priors.export_store(store, output, workers=workers)
    _say(f"{result.manifest}: {counted(result.exported, 'sample')}, {result.paired:,} paired")
    _finish(result.failures)


@command
def train(
    kind: Annotated[
        str, Argument(metavar="METHOD", help="coarse, refine, fine-decoder, ragnet, remover, scorer or your own.")
    ],
    output: Annotated[Path, _output("RUN", "The run's folder, to create or continue.")],
    priors: Annotated[list[str] | None, Option(metavar="STORE...", help="The stores to train from.")] = None,
    clean: Annotated[
        list[Path] | None, Option(metavar="PHOTOS...", help="Photos without reflections, to blend pairs from afresh.")
    ] = None,
    panoramas: Panoramas = None,
    preset: Annotated[
        str | None,
        Option(metavar="paper|small", help="The full size, or one for a CPU.  [default: the method's first]"),
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="W,...", help="How often each store is drawn from.  [default: by size]")
    ] = None,
    validate: Annotated[str | None, Option(metavar="STORE", help="Held-out samples to validate on.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Optimiser steps in all.")] = None,
    seed: Annotated[int | None, Option(metavar="S", help="[default: 0]")] = None,
    config: Config = None,
    coarse: Annotated[str | None, Option(metavar="RUN", help="For a second stage: the first one.")] = None,
    base: Annotated[str | None, Option(metavar="ID|DIR", help="For coarse: Stable Diffusion 2.1.")] = None,
    teacher: Annotated[
        Literal["auto", "evidence", "truth"] | None,
        Option(help="For scorer: the store's evidence, or the pairs' true reflection.  [default: auto]"),
    ] = None,
    allow_light: Annotated[
        bool, Option("--allow-light", help="Let the paper preset train on priors that are not the paper's.")
    ] = False,
    allow_overlap: Annotated[
        bool, Option("--allow-overlap", help="Validate on samples that overlap the training stores.")
    ] = False,
    init: Annotated[
        str | None, Option(metavar="RUN", help="Fine-tune: start from a run's or published weights.")
    ] = None,
    plugin: Plugin = None,
) -> None:
    """Train a FUMO stage, RAGNet, a light scorer or your own method from stores."""
    try:
        shares = [float(weight) for weight in weights.split(",")] if weights else None
    except ValueError:
        raise FumoError(f"--weights takes numbers with commas between them, not {weights!r}.") from None
    result = fumo_train.train(
        kind,
        priors,
        output,
        preset=preset,
        weights=shares,
        validate=validate,
        steps=steps,
        seed=seed,
        config=config,
        coarse=coarse,
        base=base,
        teacher=teacher,
        allow_light=allow_light,
        allow_overlap=allow_overlap,
        init=init,
        clean=clean,
        panoramas=panoramas,
        plugin=plugin,
    )
    if _is_first_process():
        figures = "".join(f"\n  {name} {value:.4f}" for name, value in result.validation.items())
        skipped = f", with {counted(result.skipped, 'step')} skipped as not finite" if result.skipped else ""
        _say(f"{output}: saved at step {result.step:,} of {result.steps:,}{skipped}{figures}")
    raise typer.Exit(130 if result.step < result.steps else 0)


@command
def remove(
    output: Annotated[Path, _output("DIR", "Where the results go, under the photos' own names.")],
    sources: Annotated[list[Path] | None, Argument(metavar="SOURCE...", help=SOURCE_HELP)] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="ID|DIR|FILE|light",
            help="A run, a weights file or a hub id.  [default: the published FUMO with a GPU or --server; else light]",
        ),
    ] = None,
    format: Annotated[Literal["png", "jpeg"], Option(help="The results' file format.")] = "png",
    priors: Annotated[str | None, Option(metavar="STORE", help="Take the priors from here; score nothing.")] = None,
    strength: Annotated[float, Option(metavar="0..1", help="From the photo (0) to the result (1).")] = 1.0,
    coarse: Annotated[bool, Option("--coarse", help="Also save the first stage, as NAME.coarse.png.")] = False,
    compare: Annotated[bool, Option("--compare", help="Also save a side-by-side NAME.compare.png.")] = False,
    size: Annotated[
        str | None, Option(metavar="N|native|published", help="The short side to work at.  [default: as in training]")
    ] = None,
    precision: Annotated[
        Literal["auto", "bfloat16", "float32"], Option(help="Auto is bfloat16 where the hardware has it.")
    ] = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that are in a result's way.")] = False,
    scorer: Annotated[
        str | None, Option(metavar="light|ID|DIR", help="Another scorer than the one it was trained with.")
    ] = None,
    plugin: Plugin = None,
    backend: Backend = None,
    server: Server = None,
    config: Config = None,
    mixed: Mixed = None,
    target: Target = None,
) -> None:
    """Remove reflections from photos."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would spin beside the decoder's.
    result = fumo_train.remove(
        _sources(sources or [], mixed, target, None),
        model,
        output,
        format=format,
        priors=priors,
        strength=strength,
        coarse=coarse,
        compare=compare,
        size=size,
        precision=precision,
        overwrite=overwrite,
        scorer=scorer,
        plugin=plugin,
        backend=backend,
        server=server,
        config=config,
    )
    _say(f"{output}: {counted(len(result.outputs), 'photo')} done ({result.made:,} new)")
    _finish(result.failures)


@command
def evaluate(
    outputs: Annotated[list[Path], Argument(metavar="OUTPUTS...", help="A folder of results for each method.")],
    truth: Annotated[list[Path] | None, Option(metavar="SOURCE...", help="The pairs of each benchmark.")] = None,
    protocol: Annotated[
        Literal["rgb", "per-channel", "multiple-of-32"], Option(help="How PSNR is taken, and at what size.")
    ] = "rgb",
    metrics: Annotated[str, Option(metavar="NAME,...", help="Also any of lpips, clipiqa and musiq.")] = "",
    size: Annotated[str | None, Option(metavar="N|published", help="Score at this short side.")] = None,
    pattern: Annotated[
        list[str] | None, Option(metavar="TEXT", help="An output's name, such as '{name}_output'; for all, or each.")
    ] = None,
    name: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Each method's name.  [default: its folder's]")
    ] = None,
    figure: Annotated[Path | None, Option(metavar="FILE", help="Draw some photos under each method, as PNG.")] = None,
    photo: Annotated[list[str] | None, Option(metavar="ID", help="A photo for the figure; repeat for more.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print the comparison as Markdown.")] = False,
    latex: Annotated[bool, Option("--latex", help="Print it as a LaTeX table.")] = False,
    as_json: Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, by image and by dataset.")] = False,
    per_image: Annotated[bool, Option("--per-image", help="Give each image a row in the table.")] = False,
    mixed: Mixed = None,
    target: Target = None,
) -> None:
    """Score methods' results against the truth, beside the untouched input."""
    from fumo_train.evaluation import comparison, tables

    if markdown + latex + (as_json or as_csv or per_image) > 1 or (as_json and as_csv):
        raise FumoError("--json, --csv, --per-image, --markdown and --latex exclude each other.")
    sources = _sources(truth or [], mixed, target, None) if truth or mixed or target else []
    is_comparison = max(len(outputs), len(sources)) > 1 and not (as_json or as_csv or per_image)
    is_comparison |= markdown or latex
    scores = fumo_train.evaluate(
        outputs if len(outputs) > 1 or is_comparison else outputs[0],
        sources,
        protocol=protocol,
        metrics=metrics.lower().replace("-", "").replace(",", " ").split(),
        size=size,
        pattern=pattern or "{name}",
        names=name or (),
        figure=figure,
        photos=photo or (),
    )
    if as_json:
        print(json.dumps(scores, indent=2))
    elif as_csv:
        _say(tables.as_csv(scores).rstrip("\n"))
    elif is_comparison:
        _say(comparison.as_comparison(scores, "markdown" if markdown else "latex" if latex else "text"))
    else:
        _say(tables.as_table(scores, per_image))
    if figure:
        log.info(f"Wrote {figure}")


def _sources(given: list[Path], mixed: Path | None, target: Path | None, reflection: Path | None) -> "list[Source]":
    if not (mixed or target or reflection):
        if not given:
            raise FumoError("Name a source: an image, a folder or a manifest.")
        return list(given)
    if not (mixed and target) or len(given) > 1:
        raise FumoError("--mixed and --target go together, with at most the one folder that holds them.")

    def find(folder: Path) -> Path:
        return given[0] / folder if given and (given[0] / folder).is_dir() else folder

    return [fumo_priors.Folders(find(mixed), find(target), reflection and find(reflection))]


def _printable(text: str) -> str:
    """File names and model replies must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def _say(text: str) -> None:
    print(_printable(text))


def _print_summary(summary: dict[str, Any]) -> None:
    from fumo_priors.report.text import format_summary

    _say(format_summary(summary))


def _finish(failures: dict[str, str]) -> None:
    if failures:
        lines = [f"{name}: {cause}" for name, cause in failures.items()]
        log.error(f"{counted(len(lines), 'input')} failed:\n{first_few(lines, 100)}")
        raise typer.Exit(1)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(_printable(record.getMessage()), file=sys.stderr)


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def main() -> None:
    # Searching torch's millions of objects for cycles while importing takes a quarter of the start-up.
    gc.set_threshold(700, 10, 1000)
    # On a CPU, torch would otherwise spend a quarter of its time on page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO if _is_first_process() else logging.ERROR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A batch system's stop then saves, like Ctrl-C.
    try:
        app(sys.argv[1:], prog_name="fumo")
    except FumoError as error:
        log.error(f"Error: {error}")
        sys.exit(2)
    except MemoryError:
        log.error("Error: out of memory. Use a smaller size, batch or number of workers.")
        sys.exit(2)
    except OSError as error:
        log.error(f"Error: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
        sys.exit(2)


if __name__ == "__main__":
    main()
