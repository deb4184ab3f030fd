"""Print time, peak memory, accuracy and the ratio to the fastest peer, as Markdown."""

import argparse
import json
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path

from benchmarks import (
    csv_reading,
    dask_cluster,
    domain_models,
    exact_methods,
    gaussian_process,
    high_dimensional,
    report,
    scaling,
    structured_kernels,
    subprocesses,
    survey,
    svm,
    table_groups,
    tables,
    tuning,
    unsupervised,
)
from benchmarks.sections import Comparison, Section, run_comparison

_SUMMARY_PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
_SUMMARY_MARKER = "<!-- summary -->\n"
_RESULTS_PAGE = _SUMMARY_PAGE.with_stem("benchmark-results")
_SAVED_RESULTS = Path(__file__).parent / "latest.json"  # lets sections run in separate invocations
SECTIONS = {
    section.name: section
    for section in (
        Section(exact_methods.compare_kernel_product, 10),
        Section(svm.compare_svc_binary, 5),
        Section(svm.compare_svc_float32, 1),
        Section(svm.compare_svc_multiclass, 3),
        Section(svm.compare_svm_variants, 5),
        Section(svm.compare_svc_prediction, 3),
        Section(high_dimensional.compare_embedding_fits, 2),
        Section(high_dimensional.compare_embedding_prediction, 1.5),
        Section(high_dimensional.compare_text_svc, 1),
        Section(exact_methods.compare_exact_ridge, 5),
        Section(exact_methods.compare_kernel_pca, 5),
        Section(scaling.compare_nystroem_ridge, 6, timeout=90),
        Section(scaling.compare_gp_length_scales, 5),
        Section(gaussian_process.compare_gp_exact, 6),
        Section(gaussian_process.compare_gp_vecchia, 4, timeout=200),
        Section(gaussian_process.compare_gp_classifier, 5),
        Section(scaling.compare_smoothing_spline, 100),
        Section(tuning.compare_grid_search, 10),
        Section(tuning.compare_ridge_cv),
        Section(structured_kernels.compare_graph_kernels, 5),
        Section(structured_kernels.compare_string_kernels, 2),
        Section(domain_models.compare_fingerprint_kernels, 5),
        Section(domain_models.compare_series_kernels, 5),
        Section(domain_models.compare_attributed_graph_kernels, 5),
        Section(domain_models.compare_relevance_vectors, 10),
        Section(unsupervised.compare_unsupervised, timeout=20),
        Section(survey.compare_sparse_and_other_kernels, 2),
        Section(survey.compare_gram_matrices, 2),
        Section(survey.compare_small_inputs, 1 / 1.5),
        Section(subprocesses.compare_startup, measures_scaling=False),
        Section(survey.compare_survey, max_ratio=6, measures_scaling=False),
        Section(subprocesses.compare_command_line, has_peers=False),
        Section(csv_reading.compare_csv_reading, has_peers=False),
        Section(scaling.compare_row_scaling, has_peers=False),
        Section(gaussian_process.compare_gp_million_points, has_peers=False),
        Section(unsupervised.compare_nystroem_projections, has_peers=False),
        Section(dask_cluster.compare_dask_workers, 1 / 1.3, has_peers=False, timeout=90),
        Section(svm.compare_svc_probabilities, 1 / 4, has_peers=False),
        Section(svm.compare_svm_formulations, has_peers=False),
        Section(high_dimensional.compare_logistic_regression, 1 / 4, has_peers=False),
        Section(scaling.compare_many_centers, 1 / 3, has_peers=False, timeout=90),
        Section(svm.compare_reduced_set, has_peers=False),
        Section(structured_kernels.compare_multiple_kernels, has_peers=False),
        Section(scaling.compare_center_selection, has_peers=False),
        Section(tuning.compare_automatic_search, has_peers=False),
    )
}
#: Each group of tables, and the models that run on it.
TABLE_GROUPS = {
    group.__name__.removeprefix("load_"): (group, models)
    for group, models in (
        (table_groups.load_development_tables, ["Mercer", "CatBoost", "LightGBM", "Linear"]),
        (table_groups.load_held_out_tables, tables.MODELS),
        (table_groups.load_full_size_tables, ["Mercer", "CatBoost"]),
        (table_groups.load_noisy_tables, ["Mercer"]),
    )
}
#: The rows of the summary: the task, the peers, and the sections or the group of tables.
_SUMMARY_ROWS = [
    ("Learned kernel, on the tables it was developed on", "CatBoost", "development_tables"),
    ("Learned kernel, on fresh tables", "CatBoost", "held_out_tables"),
    ("Binary `SVC` fit", "intelex, scikit-learn", "svc_binary"),
    ("Multiclass `SVC` fit", "the same", "svc_multiclass"),
    ("`SVR`, ν and one-class fit", "the same", "svm_variants"),
    ("`SVC` prediction", "the same", "svc_prediction"),
    ("Grid search", "the same", "grid_search"),
    ("Embeddings: fit and prediction", "the same", "embedding_fits embedding_prediction"),
    ("Linear `SVC` on text", "`LinearSVC`", "text_svc"),
    (
        "`KernelRidge`, exact and on Nyström centres",
        "himalaya, scikit-learn",
        "exact_ridge nystroem_ridge",
    ),
    ("`KernelPCA`", "scikit-learn", "kernel_pca"),
    (
        "Exact Gaussian processes",
        "GPyTorch, scikit-learn",
        "gp_length_scales gp_exact gp_classifier",
    ),
    ("Gaussian processes with `Vecchia`", "GPBoost", "gp_vecchia"),
    ("Graph kernels", "GraKeL", "graph_kernels attributed_graph_kernels"),
    ("String kernels", "strkernels, scikit-learn", "string_kernels"),
    ("Fingerprints and time series", "RDKit, tslearn", "fingerprint_kernels series_kernels"),
    ("Relevance vector machines", "sklearn-rvm", "relevance_vectors"),
    ("200 rows: fit, and one prediction", "scikit-learn", "small_inputs"),
    ("A new process on 200 rows", "scikit-learn", "startup"),
]


def _generate_summary_lines(saved_results: dict) -> Iterator[str]:
    """Yield the lines of the summary table, from the results of all sections."""
    yield report.SUMMARY_HEADER
    for task, peer, names in _SUMMARY_ROWS:
        if names not in TABLE_GROUPS:
            rows = [Comparison(*row) for name in names.split() for row in saved_results[name]]
            note = "a lower bound" * any(row.is_lower_bound for row in rows)
            if ratios := [row.ratio for row in rows if row.ratio]:
                yield report.format_summary_row(task, peer, ratios, note)
        elif saved_results[names]:
            errors, seconds = tables.compute_ratios(saved_results[names], "Mercer")
            mean = statistics.geometric_mean(errors)
            note = f"{mean:.2f} of its error; {max(errors):.2f} at worst"
            yield report.format_summary_row(task, peer, 1 / seconds, note)


def _write_pages(saved_results: dict) -> None:
    """Write the summary, the chart and the results page to the manual."""
    results = {
        section: [Comparison(*row) for row in saved_results[name]]
        for name, section in SECTIONS.items()
    }
    before, _, after = _SUMMARY_PAGE.read_text("utf-8").split(_SUMMARY_MARKER)
    _SUMMARY_PAGE.write_text(
        _SUMMARY_MARKER.join(
            [before, "\n".join(["", *_generate_summary_lines(saved_results), "", ""]), after]
        ),
        "utf-8",
    )
    report.draw_chart(results, _SUMMARY_PAGE.with_suffix(".png"))
    lines = ["# Benchmark results\n"]
    lines += ["`make bench` writes this page. [Benchmarks](benchmarks.md) has the method.\n"]
    lines += report.generate_page_lines(results)
    for name, (group, _) in TABLE_GROUPS.items():
        if saved_results[name]:
            lines += [
                f"\n## {group.__doc__.rstrip('.')}\n",
                *tables.generate_table_lines(saved_results[name]),
            ]
    _RESULTS_PAGE.write_text("\n".join([*lines, ""]), "utf-8")


def _run_section(name: str, data_directory: Path | None) -> dict | list:
    """Run and print the section or the group of tables `name`, and return its results."""
    if name in TABLE_GROUPS:
        group, models = TABLE_GROUPS[name]
        if results := tables.compare_models(group(data_directory), models):
            print("", *tables.generate_table_lines(results), sep="\n", flush=True)
        return results
    section = SECTIONS[name]
    rows = []
    for row in section.generate_rows(data_directory):
        rows.append(run_comparison(row, section))
        print(report.format_row(rows[-1]), flush=True)
    print(report.format_section_row(section, rows), flush=True)
    return rows


def main() -> None:
    """Run the requested sections."""
    parser = argparse.ArgumentParser("benchmarks", description=__doc__)
    names = [*SECTIONS, *TABLE_GROUPS]
    parser.add_argument("--data", type=Path, help="a directory of .npz files; else generated data")
    parser.add_argument("--only", nargs="*", choices=names, default=names)
    parser.add_argument("--write", action="store_true", help="put the results in the manual")
    options = parser.parse_args()
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a directory")
    warnings.simplefilter("ignore")
    saved_results = json.loads(_SAVED_RESULTS.read_text()) if _SAVED_RESULTS.exists() else {}
    print(report.TABLE_HEADER)
    for name in options.only:
        saved_results[name] = _run_section(name, options.data)
        _SAVED_RESULTS.write_text(json.dumps(saved_results))
    if options.write:
        if missing := [name for name in names if name not in saved_results]:
            parser.error(f"--write needs every section; not yet run: {' '.join(missing)}")
        _write_pages(saved_results)


if __name__ == "__main__":
    main()
