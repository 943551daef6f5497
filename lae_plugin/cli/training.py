"""`rrlae simulate`, `candidates`, `train`, `tune` and `evaluate`."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lae_plugin import constants
from lae_plugin.cli.arguments import Subparsers, add_allow_partial_option, add_overwrite_option
from lae_plugin.detect.model_paths import SHIPPED_MODELS

LABELS_HELP = "a FITS, CSV or ECSV table of TARGETID, GRADE (1 or 2 for an LAE) or CLASS, and Z_LYA or Z"


def add_commands(commands: Subparsers) -> None:
    for add in _add_simulate, _add_candidates, _add_train, _add_tune, _add_evaluate:
        add(commands)


def _add_simulate(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "simulate",
        help="write a mock production with its truth",
        description="Write simulated spectra as coadd and redrock files (500 spectra and 223 MB a coadd), and "
        "truth.fits. The redrock rows are drawn at random, not fitted.",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="output directory")
    _add_number(parser, "-n --spectra", constants.TARGETS_PER_FILE, "number of spectra")
    parser.add_argument(
        "--program",
        choices=constants.MOCK_PROGRAMS,
        default="mixed",
        help="mixed (default) is rich in LAEs and hard contaminants; survey has an ELG survey's mix; medium and red "
        "are pilot programs selected in medium bands, written with priors.fits. It sets the next three defaults",
    )
    parser.add_argument("--rate", dest="lae_rate", type=float, metavar="R", help="fraction of LAEs")
    parser.add_argument("--depth", type=float, metavar="T", help="exposure time in units of 1000 s of dark time")
    parser.add_argument("--z-range", nargs=2, type=float, metavar=("LOW", "HIGH"), help="range of Lya redshifts")
    _add_number(parser, "--seed", 0, "random seed")
    parser.set_defaults(handler=_run_simulate)


def _run_simulate(args: argparse.Namespace) -> None:
    from lae_plugin.training.mock import write_mock
    from lae_plugin.training.mock_programs import make_program

    options = {"lae_rate": args.lae_rate, "z_range": args.z_range, "depth": args.depth}
    write_mock(args.output, args.spectra, args.seed, program=args.program, **options)
    print(f"{args.spectra} simulated spectra are in {args.output}, and their truth in {args.output / 'truth.fits'}")
    if (program := make_program(args.program, **options)).is_pilot:
        print(f"Run them with --rate {program.lae_rate:g} --priors {args.output / 'priors.fits'}")


def _add_candidates(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "candidates",
        help="choose spectra to label, from a FastSpecFit catalog",
        description="Select the paper's LAE candidates (Methods I and II) and its supplementary quasars and ELGs. "
        "Fill in the candidates' GRADE (0, 1 or 2), and the result is a label table for `rrlae train`.",
    )
    parser.add_argument("catalogs", nargs="+", type=Path, metavar="CATALOG", help="fastspec-*.fits files")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a .csv, .ecsv or .fits table")
    _add_number(parser, "--z-max", constants.CANDIDATE_Z_MAX, "highest Lya redshift, up to 6")
    parser.add_argument("--allow-partial", action="store_true", help="skip unusable catalogs, and mark the output")
    _add_number(parser, "--supplement", constants.SUPPLEMENT_SIZE, "number of non-LAE quasars, and of ELGs")
    _add_number(parser, "--seed", 0, "random seed")
    add_overwrite_option(parser)
    parser.set_defaults(handler=_run_candidates)


def _run_candidates(args: argparse.Namespace) -> None:
    from lae_plugin.training.candidates import SAMPLES, find_candidates

    table = find_candidates(**_get_keyword_arguments(args))
    _print_columns({"spectra": {sample: (table["SAMPLE"] == sample).sum() for sample in SAMPLES}})
    print(f"{len(table)} spectra are listed in {args.output}")


def _add_number(parser: argparse.ArgumentParser, flags: str, default: float, description: str) -> None:
    metavar, description = "N" if isinstance(default, int) else "X", f"{description} (default: %(default)s)"
    parser.add_argument(*flags.split(), type=type(default), default=default, metavar=metavar, help=description)


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="*", type=Path, metavar="INPUT", help="coadd files, productions or runs' OUTDIRs"
    )
    parser.add_argument("--labels", type=Path, metavar="TABLE", help=LABELS_HELP)
    _add_number(parser, "--seed", 0, "random seed")
    parser.add_argument("--device", default="cpu", metavar="D", help="cpu, cuda or cuda:N (default: %(default)s)")


def _add_train(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "train",
        help="train or fine-tune a model",
        description="With INPUT, fine-tune a shipped model on your labeled spectra mixed with simulated ones, and "
        "test it on 15% of the labels. Without, train a new model on the simulator, which takes hours on a CPU. "
        "The same command resumes an interrupted run.",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the .safetensors to write")
    _add_data_options(parser)
    parser.add_argument("--model", choices=SHIPPED_MODELS, help="the architecture (default: that of --init, or fast)")
    parser.add_argument("--init", metavar="M", help="initial weights: fast, paper or a .safetensors path")
    parser.add_argument("--from-scratch", action="store_true", help="start from random weights, even with INPUT")
    parser.add_argument("--no-simulator", dest="simulated", action="store_false", help="train on your spectra alone")
    parser.add_argument(
        "--sky",
        action="store_true",
        help="use the sky fibers of INPUT as non-LAEs, and as noise for simulated lines (implied without --labels)",
    )
    parser.add_argument("--steps", type=int, metavar="N", help="number of training steps (default: the model's)")
    parser.add_argument("--batch-size", type=int, metavar="N", help="peaks in a batch; for `paper`, spectra")
    add_overwrite_option(parser)
    group = parser.add_argument_group("the settings of your run (default: those of an INPUT that `rrlae run` wrote)")
    group.add_argument("--rate", type=float, metavar="R", help="expected fraction of LAEs among the targets")
    group.add_argument("--priors", type=Path, metavar="FILE", help="priors by TARGETID, as for `rrlae run`")
    group.add_argument("--z-range", nargs=2, type=float, metavar=("LOW", "HIGH"), help="range of Z_LYA to search")
    parser.set_defaults(handler=_run_train)


def _run_train(args: argparse.Namespace) -> int:
    from lae_plugin.training.metrics import format_comparison
    from lae_plugin.training.retrain import train_model

    result = train_model(**_get_keyword_arguments(args))
    if result.test:
        print(f"On {result.test['spectra']} held-out spectra; ranges are 95% intervals")
        tests = {"before": result.test_before, "new model": result.test}
        _print_columns({name: format_comparison(metrics) for name, metrics in tests.items() if metrics})
        print(f"evaluation.json and the plots are in {result.test_directory}")
    elif args.labels:
        print("Too few labels to hold any out: the new model has not been tested")
    print(f"Use it with --model {args.output}")
    return 1 if result.failures else 0


def _add_tune(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "tune",
        help="search for the hyperparameters of the paper's network",
        description="Run the paper's four-stage search, then train and test the best network. The defaults need GPUs. "
        "The same command resumes a study, or joins one that is running.",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="study directory")
    _add_data_options(parser)
    _add_number(parser, "--trials", constants.TUNE_TRIALS, "number of Optuna trials per search stage")
    _add_number(parser, "--epochs", constants.TUNE_EPOCHS, "number of epochs of an unpruned trial")
    _add_number(parser, "--spectra", constants.TUNE_SPECTRA, "number of spectra to simulate without INPUT")
    parser.set_defaults(handler=_run_tune)


def _run_tune(args: argparse.Namespace) -> int:
    import optuna

    from lae_plugin.training.metrics import format_metrics
    from lae_plugin.training.tune.study import tune

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    options = _get_keyword_arguments(args)
    result = tune(options.pop("output"), **options)
    _print_columns({"best value": {name: f"{value:.4g}" for name, value in result["values"].items()}})
    _print_columns({f"on {result['test']['spectra']} held-out spectra": format_metrics(result["test"])})
    print(f"These values are in {args.output / 'best.json'}")
    print(f"Use the model with --model {args.output / 'paper.safetensors'}")
    return 1 if result["failures"] else 0


def _add_evaluate(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "evaluate",
        help="score a run against a table of truth",
        description="Compare a run's predictions with the truth: confusion matrix, ROC, completeness, purity, "
        "calibration and redshift error. Ranges are 95% intervals.",
    )
    parser.add_argument("outdir", type=Path, metavar="OUTDIR", help="the output directory of `rrlae run`")
    parser.add_argument("truth", type=Path, metavar="TRUTH", help=LABELS_HELP)
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="write evaluation.json and the plots here")
    parser.add_argument("--rate", type=float, metavar="R", help="LAE fraction for the purity (default: the run's)")
    add_allow_partial_option(parser)
    parser.set_defaults(handler=_run_evaluate)


def _run_evaluate(args: argparse.Namespace) -> None:
    from lae_plugin.training.evaluate.run import evaluate
    from lae_plugin.training.metrics import format_comparison, format_metrics

    metrics = evaluate(**_get_keyword_arguments(args))
    run = "PARTIAL run" if metrics["partial"] else "run"
    print(f"{metrics['spectra']} spectra, {metrics['skipped']} of them skipped by the {run}")
    if metrics["selected_by_detector"]:
        print("The labels are of the detector's candidates, so they cannot measure completeness: see `rrlae audit`")
    has_non_detections = metrics["confusion"]["false_negative"] or metrics["confusion"]["true_negative"]
    lines = format_comparison(metrics) if has_non_detections else format_metrics(metrics)
    _print_columns({"proportion (95% interval), count": lines})
    if args.output:
        print(f"evaluation.json and the plots are in {args.output}")


def _get_keyword_arguments(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name != "handler"}


def _print_columns(columns: Mapping[str, Mapping[str, object]]) -> None:
    """Print a table that has a row for each key of any column."""
    from astropy.table import Table

    titles = {title: None for column in columns.values() for title in column}
    cells = {name: [str(column.get(title, "")) for title in titles] for name, column in columns.items()}
    print("\n".join(line.rstrip() for line in Table({" ": list(titles), **cells}).pformat(-1, -1, align="<")))
