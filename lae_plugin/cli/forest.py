"""`rrlae forest`: predicting LAEs from galaxy properties."""

import argparse
import sys
from pathlib import Path
from typing import Any

from lae_plugin.cli.arguments import Subparsers, add_overwrite_option

TABLE_HELP = "galaxies, one per row, as FITS, CSV, ECSV or VOTable"
OUTPUT_HELP = "the table to write: .fits, .csv, .ecsv or .vot"
JSON_HELP = "print the result as JSON"


def add_commands(commands: Subparsers) -> None:
    summary = "predict LAEs from galaxy properties, to choose targets"
    parser = commands.add_parser("forest", help=summary, description=f"A random forest to {summary}.")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, handler, add_options, summary in (
        ("train", _run_train, _add_train_options, "train a forest on galaxies whose Lya is known"),
        (
            "predict",
            _run_predict,
            _add_predict_options,
            "compute each galaxy's probability of being an LAE, and select targets",
        ),
        ("evaluate", _run_evaluate, _add_evaluate_options, "measure the forest's accuracy on held-out galaxies"),
        (
            "correlate",
            _run_correlate,
            _add_analysis_options,
            "correlate the equivalent width of Lya with each property",
        ),
        ("ew", _run_ew, _add_ew_options, "measure the flux and rest-frame equivalent width of Lya in spectra"),
        (
            "synthetic",
            _run_synthetic,
            _add_synthetic_options,
            "write a synthetic table of galaxies to try the commands on",
        ),
    ):
        action = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        add_options(action)
        action.set_defaults(handler=handler)


def _parse_mapping(text: str) -> tuple[str, str]:
    canonical_name, _, column_name = (part.strip() for part in text.partition("="))
    if not (canonical_name and column_name):
        raise argparse.ArgumentTypeError(f"expected NAME=COLUMN, such as log_mass=MSTAR, got {text!r}")
    return canonical_name, column_name


def _parse_seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):
        raise argparse.ArgumentTypeError(f"expected an integer from 0 to 2**32 - 1, got {text!r}")
    return int(text)


def _add_output_options(parser: argparse.ArgumentParser, description: str = OUTPUT_HELP, required: bool = True) -> None:
    parser.add_argument("-o", "--output", type=Path, required=required, metavar="FILE", help=description)
    add_overwrite_option(parser)


def _add_column_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        type=_parse_mapping,
        action="append",
        default=[],
        metavar="NAME=COLUMN",
        help="read NAME (a feature, ew_lya, is_lae, z, survey or field) from the table's COLUMN; may be repeated",
    )


def _add_sample_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, metavar="TABLE", help=f"{TABLE_HELP}, labeled by ew_lya or by is_lae")
    parser.add_argument(
        "--features",
        nargs="+",
        metavar="NAME",
        help="feature columns, separated by spaces or commas (default: those present among log_mass, "
        "log_sfr, ebv, metallicity, age, re_kpc, sersic_n and axis_ratio)",
    )
    _add_column_option(parser)
    parser.add_argument(
        "--z-range", type=float, nargs=2, metavar=("MIN", "MAX"), help="use only these redshifts (default: all)"
    )


def _add_train_options(parser: argparse.ArgumentParser) -> None:
    _add_sample_options(parser)
    _add_output_options(parser, "the model file to write (.npz)")
    parser.add_argument(
        "--search",
        action="store_true",
        help="choose the number of trees, their depth and the features per split by five-fold cross-validation "
        "(default: 500, 20 and 3)",
    )
    parser.add_argument(
        "--seed", type=_parse_seed, default=0, help="random seed of the trees and the folds (default: 0)"
    )


def _add_predict_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from `rrlae forest train`")
    parser.add_argument("table", type=Path, metavar="TABLE", help=TABLE_HELP)
    _add_output_options(parser)
    _add_column_option(parser)
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument(
        "--purity", type=float, metavar="P", help="select the most galaxies whose expected LAE fraction is at least P"
    )
    selection.add_argument("--top", type=int, metavar="N", help="select the N most probable galaxies")


def _add_analysis_options(parser: argparse.ArgumentParser) -> None:
    _add_sample_options(parser)
    add_overwrite_option(parser)
    parser.add_argument("--json", action="store_true", help=JSON_HELP)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="forest-plots",
        metavar="DIR",
        help="output directory for the plots (default: %(default)s)",
    )


def _add_evaluate_options(parser: argparse.ArgumentParser) -> None:
    _add_analysis_options(parser)
    parser.add_argument("--splits", type=int, default=100, metavar="N", help="number of 80/20 splits (default: 100)")
    parser.add_argument(
        "--transfer",
        type=float,
        nargs=2,
        default=(4.5, 6.0),
        metavar=("MIN", "MAX"),
        help="also test on these redshifts, after training outside them (default: 4.5 6)",
    )


def _add_ew_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "spectrum",
        type=Path,
        metavar="SPECTRUM",
        help="a table of wave (observed Angstrom), flux and error; or a list of such tables, with columns file and z",
    )
    parser.add_argument("--z", type=float, help="the redshift, unless a list gives it")
    parser.add_argument("--json", action="store_true", help=JSON_HELP)
    _add_output_options(parser, required=False)


def _add_synthetic_options(parser: argparse.ArgumentParser) -> None:
    _add_output_options(parser)
    parser.add_argument("-n", type=int, default=1000, help="number of galaxies (default: 1000)")
    parser.add_argument("--seed", type=_parse_seed, default=0, help="random seed (default: 0)")


def _get_common_arguments(args: argparse.Namespace) -> dict[str, Any]:
    features = [name.strip() for argument in args.features or () for name in argument.split(",") if name.strip()]
    return {"features": features, "columns": dict(args.column), "z_range": args.z_range, "overwrite": args.overwrite}


def _run_train(args: argparse.Namespace) -> None:
    from lae_plugin.cli import forest_output
    from lae_plugin.forest import train

    model = train(args.table, args.output, search=args.search, seed=args.seed, **_get_common_arguments(args))
    print(f"{forest_output.format_model(model)}\nWrote {args.output}")


def _run_predict(args: argparse.Namespace) -> None:
    from lae_plugin.cli import forest_output
    from lae_plugin.forest import predict

    table = predict(
        args.model,
        args.table,
        args.output,
        columns=dict(args.column),
        purity=args.purity,
        top=args.top,
        overwrite=args.overwrite,
    )
    print(f"{forest_output.format_prediction(table, bool(args.purity or args.top))}\nWrote {args.output}")


def _run_evaluate(args: argparse.Namespace) -> None:
    from lae_plugin.cli import forest_output
    from lae_plugin.forest import evaluate

    result = evaluate(
        args.table, args.output, transfer=args.transfer, splits=args.splits, **_get_common_arguments(args)
    )
    print(forest_output.format_json(result) if args.json else forest_output.format_evaluation(result))
    print(f"The plots are in {args.output}", file=sys.stderr)


def _run_correlate(args: argparse.Namespace) -> None:
    from lae_plugin.cli import forest_output
    from lae_plugin.forest import correlate

    table = correlate(args.table, args.output, **_get_common_arguments(args))
    print(forest_output.format_json(table) if args.json else forest_output.format_table(table))
    print(f"The plots are in {args.output}", file=sys.stderr)


def _run_ew(args: argparse.Namespace) -> int:
    from lae_plugin.cli import forest_output
    from lae_plugin.forest import measure_ew

    table = measure_ew(args.spectrum, args.z, args.output, overwrite=args.overwrite)
    if "problem" not in table.colnames:
        print(forest_output.format_json(table[0]) if args.json else forest_output.format_line_fit(table[0]))
        return 0
    print(forest_output.format_json(table) if args.json else forest_output.format_line_fits(table))
    return int(any(table["problem"]))


def _run_synthetic(args: argparse.Namespace) -> None:
    from lae_plugin.forest import synthetic_galaxies

    synthetic_galaxies(args.n, args.seed, args.output, overwrite=args.overwrite)
    print(f"Wrote {args.n} synthetic galaxies to {args.output}")
